"""Copies a model's outputs, of any library, dtype and device, into the array that the kernels read."""

from typing import Any

import numpy as np

from workbench.core.checks import NonFiniteError
from workbench.core.support import Support, as_array
from workbench.search import layout
from workbench.search.model import Root, Step
from workbench.search.tensor_copy import CopyTable, TensorCopier

_ERRORS = {
    layout.BAD_REWARD: (NonFiniteError, "reward is not finite"),
    layout.BAD_DISCOUNT: (ValueError, "discount does not lie between -1 and 1"),
    layout.BAD_VALUE: (NonFiniteError, "value is not finite"),
    layout.BAD_LOGITS: (NonFiniteError, "prior_logits holds NaN or +inf"),
    layout.NO_ACTION: (ValueError, "there is no legal action"),
    layout.NO_OUTCOME: (ValueError, "a chance node has no outcome among the first Root.outcome_count"),
    layout.ILLEGAL_CHILD: (ValueError, "an action that tree has tried is not legal"),
}


class Field:
    """One model output. `targets` maps each accepted shape to its columns and its kernel flag."""

    def __init__(
        self, name: str, targets: dict[tuple[int, ...], tuple[np.ndarray, int]], copy_table: CopyTable
    ) -> None:
        self._name, self._targets, self._copier = name, targets, TensorCopier(copy_table)
        self._flag = 0
        self._target: np.ndarray
        self._number: float | None = None
        self._shape: tuple[int, ...] | None = None

    def copy_output(self, field: Any, source: str = "Step") -> int:
        if type(field) is float:
            if field == self._number:
                return self._flag
        elif type(field) is np.ndarray and field.shape == self._shape:
            self._target[...] = field
            return self._flag
        elif self._copier.try_schedule(field):
            return self._flag
        array = as_array(field)
        if array.shape not in self._targets:
            raise self._make_shape_error(source, array.shape)
        self._target, self._flag = self._targets[array.shape]
        self._target[...] = array
        self._number, self._shape = (field, None) if type(field) is float else (None, array.shape)
        self._copier.configure(field, self._target)
        return self._flag

    def _make_shape_error(self, source: str, shape: tuple[int, ...]) -> ValueError:
        first, *others = self._targets
        allowed = " or ".join(str(list(allowed_shape)) for allowed_shape in [first, *others[1:]])
        binned = self._name in ("reward", "value") and len(shape) == 2
        advice = ". Logits over bins need a support= with as many bins." if binned else ""
        return ValueError(f"{source}.{self._name} has shape {list(shape)}, but must have {allowed}{advice}")


class Outputs:
    """`array` [B, 2 + 2 bins + 2 W] concatenates discount, chance, reward, value, prior logits and the legal mask.

    W is the `width` of a step's logits. A root's have `action_count` columns.
    """

    def __init__(
        self, batch_size: int, action_count: int, width: int, support: Support | None, copy_table: CopyTable
    ) -> None:
        bins = 1 if support is None else support.bins
        array = self.array = np.zeros((batch_size, 2 + 2 * bins + 2 * width), np.float32)

        def create_scalar_field(name: str, first: int, flag: int = 0, binned_flag: int = 0) -> Field:
            column = array[:, first]
            targets: Any = {(batch_size,): (column, flag), (batch_size, 1): (column[:, None], flag)}
            if binned_flag and support is not None:
                targets[batch_size, bins] = array[:, first : first + bins], binned_flag
            return Field(name, targets if name == "value" else targets | {(): (column, flag)}, copy_table)

        def create_edge_fields(count: int) -> tuple[Field, Field]:
            shape, first = (batch_size, count), 2 + 2 * bins
            logits, legal = array[:, first : first + count], array[:, first + width : first + width + count]
            return (
                Field("prior_logits", {shape: (logits, 0)}, copy_table),
                Field("legal", {shape: (legal, layout.MASKED)}, copy_table),
            )

        self.discount = create_scalar_field("discount", 0)
        self.chance = create_scalar_field("chance", 1, layout.HAS_CHANCE)
        self.reward = create_scalar_field("reward", 2, binned_flag=layout.BINNED_REWARD)
        self.value = create_scalar_field("value", 2 + bins, binned_flag=layout.BINNED_VALUE)
        self.logits, self.legal = create_edge_fields(width)
        self._root_fields = (self.logits, self.legal) if width == action_count else create_edge_fields(action_count)
        array[:, 0] = 1

    def copy_root(self, root: Root) -> int:
        """Copy in the outputs of `root`, and return the flags that describe `array`."""
        logits, legal = self._root_fields
        flags = logits.copy_output(root.prior_logits, "Root") | self.value.copy_output(root.value, "Root")
        return flags if root.legal is None else flags | legal.copy_output(root.legal, "Root")

    def copy_step(self, step: Step) -> int:
        _, reward, discount, logits, value, legal, chance = step
        flags = (
            self.reward.copy_output(reward)
            | self.discount.copy_output(discount)
            | self.logits.copy_output(logits)
            | self.value.copy_output(value)
        )
        if chance is not None:
            flags |= self.chance.copy_output(chance)
        return flags if legal is None else flags | self.legal.copy_output(legal)


def make_output_error(code: int, simulation: int) -> Exception:
    """Return the exception for a kernel's negative return `code`."""
    row, error_code = divmod(~code, 8)
    error_type, text = _ERRORS[error_code]
    if not simulation:
        return error_type(f"In row {row} of the Root, {text}")
    advice = ". At a terminal state, the discount must be 0." if error_code == layout.NO_ACTION else ""
    return error_type(f"In row {row} of the Step of simulation {simulation}, {text}{advice}")
