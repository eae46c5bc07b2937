"""The search loop: one model call and one kernel call per simulation."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.core.batch import map_nested
from workbench.core.memory import require_memory
from workbench.core.support import Support, as_array
from workbench.search import kernels, layout
from workbench.search.model import Root, StaticStep, Step, StepFunction
from workbench.search.outputs import Outputs, make_output_error
from workbench.search.result import SearchResult
from workbench.search.rules import PUCT, Gumbel, Rule
from workbench.search.sampling import Gaussian, Sampled
from workbench.search.states import count_state_bytes, create_state_store, unbind_rows
from workbench.search.subtree import Subtree
from workbench.search.tensor_copy import CopyTable
from workbench.search.tree import Tree

MAX_SIMULATIONS = 10_000_000


def mcts(
    root: Root,
    step: StepFunction,
    simulations: int = 50,
    rule: Rule = PUCT(),  # noqa: B008
    support: Support | None = None,
    seed: int | np.random.Generator | None = 0,
    *,
    temperature: float = 0.0,
    tree: Subtree | None = None,
    solve: bool = False,
) -> SearchResult:
    """Search from B roots at once.

    Args:
        step: called without gradients, once per simulation for the whole batch. It never receives a terminal state: a
            row that reaches one repeats the preceding move, and if all rows do, the call is skipped.
        support: decodes rewards and values that are logits over its bins.
        seed: for root noise, ties and the choice of action.
        temperature: under PUCT, the action is drawn in proportion to visits^(1 / temperature). At 0 it is the
            most visited. Gumbel explores through its own noise.
        tree: `previous.get_subtree(action)`, to which the `simulations` are added.
        solve: back up exact values from terminal states (Winands et al. 2008). The model must be exact.
    """
    batch_size, action_count = _validate_arguments(root, simulations, rule, support, temperature, tree, solve)
    rng, width = np.random.default_rng(seed), max(action_count, root.outcome_count)
    node_count = simulations + (1 if tree is None else tree.nodes.shape[1])
    node_bytes = 4 * width + layout.NODE.itemsize + 24 + count_state_bytes(root.state)
    require_memory(node_count * batch_size * node_bytes, "This search", "Use fewer simulations or roots.")
    root_state, copy_table = root.state, CopyTable()
    if isinstance(step, StaticStep):
        root_state = map_nested(lambda leaf: as_array(leaf) if getattr(leaf, "is_cpu", False) else leaf, root_state)
    states = create_state_store(root_state, node_count, batch_size, copy_table)
    states.store_states(0, root_state)
    if tree is not None:
        tree.validate_roots(root_state, (batch_size, width), solve)
    salt = int(rng.random() * 2**31)
    trees = Tree(root, simulations, rule, support, states, tree, solve, salt)
    outputs, candidates = Outputs(batch_size, action_count, width, support, copy_table), trees.allocate_candidates()
    if error_code := kernels.read_roots(
        trees.nodes, trees.prior, trees.settings, outputs.array, outputs.copy_root(root)
    ):
        raise make_output_error(error_code, 0)
    trees.prepare_roots(rng)
    _run_simulations(trees, step, outputs, candidates, copy_table)

    shape, choice = (batch_size, action_count), np.empty(batch_size, np.int64)
    visits, q, policy = np.zeros(shape, np.int64), np.full(shape, np.nan, np.float32), np.zeros(shape, np.float32)
    kernels.summarize_roots(*trees.arrays, candidates, visits, q, policy, choice)
    if temperature and isinstance(rule, PUCT):
        log_visits = np.where(policy > 0, np.log(np.maximum(visits, 1)), -np.inf)
        choice = (log_visits + temperature * rng.gumbel(size=shape)).argmax(1)
    sampled = root.state.actions if isinstance(root.state, Sampled) else None
    # Never the caller's generator, which a rerun would advance.
    options: Any = {"rule": rule, "support": support, "seed": seed if isinstance(seed, int | np.integer) else salt}
    rerun = partial(
        mcts, root, step, simulations=simulations, temperature=temperature, tree=tree, solve=solve, **options
    )
    value = trees.value[:, 0].astype(np.float32)
    return SearchResult(visits, q, policy, choice, value, sampled, trees, rerun, root.game, temperature)


def _run_simulations(
    tree: Tree, step: StepFunction, outputs: Outputs, candidates: np.ndarray, copy_table: CopyTable
) -> None:
    copies, states, node_count = copy_table.copies[: copy_table.count], tree.states, tree.nodes.shape[1]
    advance = partial(kernels.advance_search, *tree.arrays, outputs.array, candidates, tree.plan, copies)
    is_static, state_indices = isinstance(step, StaticStep), tree.plan[2]
    device = None if is_static else states.device
    planned_actions, is_on_accelerator = unbind_rows(tree.plan[1], device), device is not None and device.type != "cpu"
    step = step.begin_search() if isinstance(step, StaticStep) else step
    previous_output, flags, last_node = None, 0, tree.kept_count - 1
    node = advance(flags, last_node)
    with torch.no_grad():
        while 0 < node < node_count:
            step_output = step(
                states.get_model_input(node, state_indices),
                planned_actions[node].to(device) if is_on_accelerator else planned_actions[node],
            )
            if flags < layout.STATIC:
                if not isinstance(step_output, Step):
                    raise TypeError(f"step must return a wb.Step, not {type(step_output).__name__}")
                if is_static:
                    copy_table.is_complete, previous_output = step_output is previous_output, step_output
                states.store_states(node, step_output.state)
                flags = outputs.copy_step(step_output) | layout.STATIC * copy_table.is_complete
            last_node, node = node, advance(flags, node)
    if node < 0:
        raise make_output_error(node, last_node + 1 - tree.kept_count)


def _validate_arguments(
    root: Any, simulations: Any, rule: Any, support: Any, temperature: float, tree: Any, solve: Any
) -> tuple[int, int]:
    """Return B and A. Validation is manual, because pydantic would add 10% to a small search."""
    if not isinstance(root, Root):
        raise TypeError(f"root must be a wb.Root, not {type(root).__name__}")
    if not hasattr(simulations, "__index__") or not 1 <= operator.index(simulations) <= MAX_SIMULATIONS:
        raise ValueError(f"simulations must be an integer from 1 to {MAX_SIMULATIONS:,}, not {simulations!r}")
    if not isinstance(rule, PUCT | Gumbel):
        raise TypeError(f"rule must be wb.PUCT(...) or wb.Gumbel(...), not {rule!r}")
    if not isinstance(support, Support | None):
        raise TypeError(f"support must be a wb.Support or None, not {support!r}")
    if not 0 <= temperature < np.inf:
        raise ValueError(f"temperature must be finite and at least 0, not {temperature}")
    if not isinstance(tree, Subtree | None):
        raise TypeError(f"tree must be the result of get_subtree(action), not {tree!r:.60}")
    if solve not in (True, False):
        raise TypeError(f"solve must be True or False, not {solve!r}")
    if solve and isinstance(root.state, Sampled):
        raise ValueError("solve=True needs every action of a node, so it does not apply to sampled_actions")
    if not isinstance(root.outcome_count, int | np.integer) or root.outcome_count < 0:
        raise ValueError(f"Root.outcome_count must be an integer of at least 0, not {root.outcome_count!r}")
    if not root.max_return > 0:
        raise ValueError(f"Root.max_return must be positive, not {root.max_return!r}")
    if isinstance(root.prior_logits, Gaussian):
        raise TypeError("A Gaussian prior needs sampled actions: root, step = wb.sampled_actions(root, step)")
    shape = np.shape(root.prior_logits)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"Root.prior_logits must have shape [B, A], neither 0, not {list(shape)}")
    return shape[0], shape[1]
