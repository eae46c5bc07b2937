"""The reference executor."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from workbench.execution.executor import Capture, Computation
from workbench.execution.tensors import as_arrays


class EagerExecutor:
    """Calls the function every time."""

    name: ClassVar[str] = "eager"
    fallback_operators: Sequence[str] = ()

    def build(self, function: Computation, inputs: Any, capture: Capture) -> Any:
        return self.run(function, inputs, ())

    def run(self, function: Computation, inputs: Any, arrays: Sequence[np.ndarray]) -> Any:
        return as_arrays(function(inputs))
