"""Compiled expansion and backup for B trees, and the entry points of all compiled search code.

Each simulation creates the next node of each tree, unless it reaches a terminal or proven node. All indices are
computed here, never by the model, so invalid outputs cannot cause an out-of-bounds access.
"""

import math

import numpy as np

from workbench.core.exponential import exp_nonpositive
from workbench.core.jit import helper, kernel, subroutine
from workbench.core.support import decode_row, find_max_logit
from workbench.search import layout, selection
from workbench.search.layout import ACTION_COUNT, BINS, IS_GUMBEL, LOW, NONE, SOLVE, SPACING, TRANSFORM, WIN_THRESHOLD
from workbench.search.tensor_copy import copy_outputs, gather_inputs

Array = np.ndarray


@subroutine
def _try_prove(nodes: Array, prior: Array, settings: Array, row: int, node: int) -> bool:
    """Give `node` its exact value if all of its edges are proven, or its best proven move is a win."""
    current, child, best = nodes[row, node], nodes[row, node].child, NONE
    is_complete = current.untried == NONE
    mass = value = proof = 0.0
    while child != NONE:
        if nodes[row, child].is_proven:
            q, probability = selection.get_edge_q(nodes, row, child), prior[row, node, nodes[row, child].action]
            mass, value = mass + probability, value + probability * q
            proof += probability * selection.get_edge_proof(nodes, row, child)
            best = child if best == NONE or q > selection.get_edge_q(nodes, row, best) else best
        else:
            is_complete = False
        child = nodes[row, child].sibling
    if current.is_chance:
        value, proof = value / mass, proof / mass
    else:
        value, proof = selection.get_edge_q(nodes, row, best), selection.get_edge_proof(nodes, row, best)
        is_complete |= proof >= settings[WIN_THRESHOLD]
    if is_complete:
        current.is_proven, current.value, current.proof = 1, value, proof
    return is_complete


@helper
def _expand_and_backup(nodes: Array, prior: Array, noisy_logits: Array, settings: Array, row: int, leaf: int) -> None:
    """Link `leaf` into the tree if it is new, and back up its value, G ← r + d G, and its proof."""
    current = nodes[row, leaf]
    may_prove = current.visits == 0 and current.discount == 0 and settings[SOLVE] != 0
    if current.visits == 0:
        current.child, current.untried, current.value, current.proof = NONE, NONE, 0.0, 0.0
        current.is_proven = may_prove
        current.sibling, nodes[row, current.parent].child = nodes[row, current.parent].child, leaf
        if current.discount != 0:
            selection.find_untried(nodes, prior, noisy_logits, settings, row, leaf)
        selection.find_untried(nodes, prior, noisy_logits, settings, row, current.parent)
    backup_return, node = current.estimate, leaf
    while node != NONE:
        current = nodes[row, node]
        current.visits += 1
        if may_prove and node != leaf:
            may_prove = _try_prove(nodes, prior, settings, row, node)
        if current.is_proven:
            backup_return = current.value
        else:
            current.value += (backup_return - current.value) / current.visits
        backup_return, node = current.reward + current.discount * backup_return, current.parent


@helper
def _read_scalar(outputs: Array, row: int, first: int, binned: int, settings: Array) -> float:
    if binned:
        return decode_row(
            outputs, row, first, int(settings[BINS]), settings[LOW], settings[SPACING], settings[TRANSFORM] != 0
        )
    return outputs[row, first]


@helper
def _read_node(nodes: Array, prior: Array, settings: Array, outputs: Array, flags: int, row: int, node: int) -> int:
    """Fill `node` from a row of `outputs`, laid out as in `Outputs`. Return an error code."""
    new_node, bins = nodes[row, node], int(settings[BINS])
    new_node.reward = _read_scalar(outputs, row, 2, flags & layout.BINNED_REWARD, settings)
    new_node.discount = outputs[row, 0]
    if not math.isfinite(new_node.reward):
        return layout.BAD_REWARD
    if not abs(new_node.discount) <= 1:
        return layout.BAD_DISCOUNT
    if new_node.discount == 0:
        new_node.estimate = 0.0
        return layout.OK
    new_node.estimate = _read_scalar(outputs, row, 2 + bins, flags & layout.BINNED_VALUE, settings)
    if not math.isfinite(new_node.estimate):
        return layout.BAD_VALUE
    new_node.is_chance = flags & layout.HAS_CHANCE != 0 and outputs[row, 1] != 0
    first, is_valid, edge_count = 2 + 2 * bins, True, selection.get_edge_count(nodes, settings, row, node)
    for action in range(edge_count):
        index = np.uint64(first + action)
        is_valid &= outputs[row, index] < np.inf
        if flags & layout.MASKED:
            is_legal = outputs[row, index + np.uint64(prior.shape[2])]
            outputs[row, index] = outputs[row, index] if is_legal else np.float32(-np.inf)
    maximum, total = find_max_logit(outputs, row, first, edge_count), 0.0
    if not is_valid:
        return layout.BAD_LOGITS
    if maximum == -np.inf:
        return layout.NO_OUTCOME if new_node.is_chance else layout.NO_ACTION
    for action in range(edge_count):
        logit = outputs[row, np.uint64(first + action)]
        prior[row, node, action] = exp_nonpositive(logit - maximum) * np.float32(logit > -np.inf)
    for action in range(edge_count):
        total += prior[row, node, action]
    for action in range(edge_count):
        prior[row, node, action] *= np.float32(1 / total)
    return layout.OK


@kernel
def advance_search(
    nodes: Array,
    prior: Array,
    noisy_logits: Array,
    settings: Array,
    outputs: Array,
    candidates: Array,
    plan: Array,
    copies: Array,
    flags: int,
    t: int,
) -> int:
    """Finish the simulation of node t, if there is one, with the model's `outputs`. Select the edges of the next.

    `plan` [3, N, B] receives each simulation's leaf, action and parent state index (node * B + row). Returns the
    next node that needs the model, N at the end, or ~(8 row + error_code).
    """
    batch_size, size = nodes.shape
    copy_outputs(copies, batch_size, t, flags & layout.STATIC)
    while True:
        needs_model = False
        for row in range(batch_size):
            leaf = plan[0, t, row]
            if leaf:
                error_code = _read_node(nodes, prior, settings, outputs, flags, row, leaf) if leaf == t else layout.OK
                if error_code:
                    return ~(8 * row + error_code)
                _expand_and_backup(nodes, prior, noisy_logits, settings, row, leaf)
            if t + 1 == size:
                continue
            node = 0
            while True:
                child, action = NONE, nodes[row, node].untried
                if nodes[row, node].child != NONE:
                    _, best = selection.select_edge(nodes, prior, noisy_logits, settings, row, node, candidates)
                    child, action = candidates[best].node, candidates[best].action
                if child == NONE or nodes[row, child].discount == 0 or nodes[row, child].is_proven:
                    break
                node = child
            if child == NONE:
                needs_model, child, nodes[row, t + 1].parent, nodes[row, t + 1].action = True, t + 1, node, action
            plan[0, t + 1, row], plan[1, t + 1, row], plan[2, t + 1, row] = child, action, node * batch_size + row
        t += 1
        if needs_model:
            gather_inputs(copies, plan, t)
        if needs_model or t == size:
            return t


@kernel
def read_roots(nodes: Array, prior: Array, settings: Array, outputs: Array, flags: int) -> int:
    """Fill node 0, which keeps the statistics of a kept subtree. Return 0, or ~(8 row + error_code)."""
    for row in range(len(nodes)):
        error_code = _read_node(nodes, prior, settings, outputs, flags, row, 0)
        if error_code:
            return ~(8 * row + error_code)
        root = nodes[row, 0]
        if not root.visits:
            root.child, root.visits, root.kept_visits, root.value = NONE, 1, 1, root.estimate
        root.parent, root.sibling, root.action, child = NONE, NONE, 0, root.child
        for action in range(int(settings[ACTION_COUNT])):
            root.action += prior[row, 0, action] > 0
        while child != NONE:
            if not prior[row, 0, nodes[row, child].action]:
                return ~(8 * row + layout.ILLEGAL_CHILD)
            child = nodes[row, child].sibling
    return 0


@kernel
def prepare_roots(nodes: Array, prior: Array, noisy_logits: Array, settings: Array, gumbel: Array) -> None:
    """Compute g + logit and the first untried action, once the roots have their noise."""
    for row in range(len(nodes)):
        for action in range(gumbel.shape[1] if settings[IS_GUMBEL] else 0):
            noisy_logits[row, action] = gumbel[row, action] + math.log(np.float64(prior[row, 0, action]))
        selection.find_untried(nodes, prior, noisy_logits, settings, row, 0)


@kernel
def summarize_roots(
    nodes: Array,
    prior: Array,
    noisy_logits: Array,
    settings: Array,
    candidates: Array,
    visits: Array,
    q: Array,
    policy: Array,
    best: Array,
) -> None:
    """The roots' `visits`, `q` and `policy` [B, A], and the `best` action [B] of the most visited unrefuted ones."""
    for row in range(len(nodes)):
        root, is_gumbel, action_count = nodes[row, 0], settings[IS_GUMBEL] != 0, visits.shape[1]
        count, max_visits, total = selection.list_candidates(nodes, prior, row, 0, candidates), 0.0, 0.0
        selection.complete_q(candidates, count, action_count, root.estimate)
        for index in range(count):
            entry = candidates[index]
            entry.explore = selection.count_new_visits(nodes, row, entry.node) if is_gumbel else entry.visits
            if is_gumbel:
                entry.score = entry.exploit + noisy_logits[row, entry.action]
            else:
                entry.score = entry.q if entry.visits else 0.0
            if selection.is_refuted(nodes, settings, row, 0, entry.node):
                entry.exploit = entry.explore = -np.inf
            max_visits, total = max(max_visits, entry.explore), total + max(entry.explore, 0.0)
        if is_gumbel:
            selection.improve_policy(candidates, count, root.untried_prior)
            if root.untried != NONE:
                untried = candidates[count - 1]
                for action in range(action_count):
                    policy[row, action] = prior[row, 0, action] / untried.prior * untried.exploit
        for index in range(count):
            entry = candidates[index]
            if not is_gumbel:  # without a `total`, every tried action is refuted
                entry.exploit = max(entry.explore, 0.0) / total if total else np.float64(entry.explore == 0)
            visits[row, entry.action], q[row, entry.action] = entry.visits, entry.q
            policy[row, entry.action] = entry.exploit
            entry.score = entry.score if entry.explore == max_visits else -np.inf
        offset = selection.get_tie_offset(nodes, settings, row, 0)
        best[row] = candidates[selection.find_best(candidates, count, offset)].action


@kernel
def replay_backups(nodes: Array, prior: Array, noisy_logits: Array, settings: Array, row: int, leaves: Array) -> None:
    """Repeat the backups that ended on `leaves`, in a tree that has been reset to its initial state."""
    for leaf in leaves:
        _expand_and_backup(nodes, prior, noisy_logits, settings, row, leaf)


@kernel
def score_node(
    nodes: Array, prior: Array, noisy_logits: Array, settings: Array, row: int, node: int, candidates: Array
) -> tuple[int, int]:
    """The Python entry point of `select_edge`, for inspection."""
    return selection.select_edge(nodes, prior, noisy_logits, settings, row, node, candidates)


@kernel
def mark_subtrees(parent: Array, is_kept: Array) -> None:
    """Extend `is_kept` [B, N] to all descendants. A `parent` [B, N] precedes its children, or is NONE."""
    for row in range(len(parent)):
        for node in range(parent.shape[1]):
            is_kept[row, node] |= parent[row, node] != NONE and is_kept[row, parent[row, node]]
