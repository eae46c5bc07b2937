"""Compiled edge selection.

Every rule gives all untried edges of a node the same value and prefers the highest prior, so a node stores only its
children and that one edge. The cost of selection is therefore independent of the number of untried edges.
"""

import math

import numpy as np

from workbench.core.jit import helper
from workbench.search.layout import (
    ACTION_COUNT,
    CONSIDERED,
    IS_GUMBEL,
    NONE,
    OUTCOME_COUNT,
    PRIOR_WEIGHTS,
    SALT,
    SIMULATIONS,
    SOLVE,
    WIN_THRESHOLD,
)

Array = np.ndarray


@helper
def get_edge_count(nodes: Array, settings: Array, row: int, node: int) -> int:
    return int(settings[OUTCOME_COUNT if nodes[row, node].is_chance else ACTION_COUNT])


@helper
def get_tie_offset(nodes: Array, settings: Array, row: int, node: int) -> int:
    """Return the edge from which ties are broken in cyclic order: 0 for Gumbel's actions, or else pseudorandom."""
    if settings[IS_GUMBEL] and not nodes[row, node].is_chance:
        return 0
    hashed = (int(settings[SALT]) + row * 40503 + node * 9176) * 2654435761 & 0xFFFFFFFF
    return ((hashed ^ hashed >> 15) * 739982445 & 0xFFFFFFFF) * get_edge_count(nodes, settings, row, node) >> 32


@helper
def _negate_child_priors(nodes: Array, prior: Array, row: int, node: int) -> None:
    child = nodes[row, node].child
    while child != NONE:
        prior[row, node, nodes[row, child].action] *= np.float32(-1)
        child = nodes[row, child].sibling


@helper
def find_untried(nodes: Array, prior: Array, noisy_logits: Array, settings: Array, row: int, node: int) -> None:
    """Set `untried` to the legal edge without a child that has the highest prior (at a Gumbel root, g + logit)."""
    edge_count, action = get_edge_count(nodes, settings, row, node), get_tie_offset(nodes, settings, row, node)
    uses_noise = node == 0 and settings[IS_GUMBEL] != 0
    best, best_key, mass = NONE, -np.inf, 0.0
    _negate_child_priors(nodes, prior, row, node)  # marks the tried edges without a scratch array
    for _ in range(edge_count):
        probability = prior[row, node, action]
        key = noisy_logits[row, action] if uses_noise else probability
        is_best = (probability > 0) & (key > best_key)
        best, best_key = action if is_best else best, key if is_best else best_key
        mass += max(probability, 0.0)
        prior[row, node, action] = abs(probability)
        action = action + 1 if action + 1 < edge_count else 0
    nodes[row, node].untried, nodes[row, node].untried_prior = best, mass


@helper
def get_edge_q(nodes: Array, row: int, child: int) -> float:
    return nodes[row, child].reward + nodes[row, child].discount * nodes[row, child].value


@helper
def get_edge_proof(nodes: Array, row: int, child: int) -> float:
    """The undiscounted return of the edge into a proven `child`."""
    return nodes[row, child].reward + np.sign(nodes[row, child].discount) * nodes[row, child].proof


@helper
def is_refuted(nodes: Array, settings: Array, row: int, node: int, child: int) -> bool:
    """Whether the move to `child` (NONE if untried) is a proven loss, or is not the best move of a proven `node`."""
    if child == NONE or not nodes[row, child].is_proven:
        return nodes[row, node].is_proven != 0
    if nodes[row, node].is_proven:
        return get_edge_q(nodes, row, child) < nodes[row, node].value - 1e-6
    return get_edge_proof(nodes, row, child) <= -settings[WIN_THRESHOLD]


@helper
def _get_halving_visits(considered: int, simulations: int, completed: int) -> int:
    """Return the visit count required of the root's next action after `completed` simulations of halving."""
    if considered <= 1:
        return completed
    phases, visits = 1, 0
    while 1 << phases < considered:
        phases += 1
    while True:
        rounds = max(1, simulations // (phases * considered))
        if completed < rounds * considered:
            return visits + completed // considered
        completed, visits, considered = completed - rounds * considered, visits + rounds, max(2, considered // 2)


@helper
def list_candidates(nodes: Array, prior: Array, row: int, node: int, candidates: Array) -> int:
    """Write the children of `node`, then its best untried edge, into `candidates`. Return their count."""
    count, child = 0, nodes[row, node].child
    while child != NONE:
        entry, child_node = candidates[count], nodes[row, child]
        entry.action, entry.node, entry.visits = child_node.action, child, child_node.visits
        entry.prior, entry.q = prior[row, node, child_node.action], get_edge_q(nodes, row, child)
        count, child = count + 1, child_node.sibling
    action = nodes[row, node].untried
    if action != NONE:
        entry = candidates[count]
        entry.action, entry.node, entry.visits, entry.prior, entry.q = action, NONE, 0, prior[row, node, action], np.nan
        count += 1
    return count


@helper
def _score_puct(candidates: Array, count: int, visits: int, value: float, settings: Array) -> None:
    low = high = value
    for index in range(count):
        if candidates[index].visits:
            low, high = min(low, candidates[index].q), max(high, candidates[index].q)
    scale = 1 / max(high - low, 1e-8)
    weight = settings[PRIOR_WEIGHTS + visits]
    for index in range(count):
        entry = candidates[index]
        entry.exploit = (entry.q - low) * scale if entry.visits else 0.0
        entry.explore = weight * entry.prior / (1 + entry.visits)
        entry.score = entry.exploit + entry.explore


@helper
def complete_q(candidates: Array, count: int, action_count: int, estimate: float) -> None:
    """`exploit` = σ(completed Q)."""
    visits = max_visits = 0
    mass = weighted = 0.0
    low, high = np.inf, -np.inf
    visited_count = count - (candidates[count - 1].visits == 0)
    for index in range(visited_count):
        entry = candidates[index]
        visits, max_visits = visits + entry.visits, max(max_visits, entry.visits)
        mass, weighted = mass + entry.prior, weighted + entry.prior * entry.q
        low, high = min(low, entry.q), max(high, entry.q)
    mixed_value = (estimate + visits * weighted / mass) / (1 + visits) if visited_count else estimate
    if visited_count < action_count:
        low, high = min(low, mixed_value), max(high, mixed_value)
    scale = 0.1 * (50 + max_visits) / max(high - low, 1e-8)
    for index in range(count):
        candidates[index].exploit = scale * ((candidates[index].q if candidates[index].visits else mixed_value) - low)


@helper
def improve_policy(candidates: Array, count: int, untried_prior: float) -> None:
    """`exploit` = π', from σ(completed Q)."""
    maximum, total = -np.inf, 0.0
    for index in range(count):
        maximum = max(maximum, candidates[index].exploit)
    for index in range(count):
        entry = candidates[index]
        factor = math.exp(entry.exploit - maximum)
        entry.exploit = entry.prior * factor
        total += entry.exploit if entry.visits else untried_prior * factor
    for index in range(count):
        candidates[index].exploit /= total


@helper
def count_new_visits(nodes: Array, row: int, node: int) -> int:
    """The visits of this search, which are those that sequential halving allocates."""
    return 0 if node == NONE else nodes[row, node].visits - nodes[row, node].kept_visits


@helper
def find_best(candidates: Array, count: int, offset: int) -> int:
    """Return the index of the highest score. Of equal ones, that is the first edge in cyclic order from `offset`."""
    best, best_score, best_rank = 0, -np.inf, 1 << 40
    for index in range(count):
        score, action = candidates[index].score, candidates[index].action
        rank = action + ((action < offset) << 32)
        is_best = (score > best_score) | ((score == best_score) & (rank < best_rank))
        best, best_score, best_rank = (index, score, rank) if is_best else (best, best_score, best_rank)
    return best


@helper
def select_edge(
    nodes: Array, prior: Array, noisy_logits: Array, settings: Array, row: int, node: int, candidates: Array
) -> tuple[int, int]:
    """Score the edges of `node` in `candidates`. Return their count and the index of the best."""
    current, count = nodes[row, node], list_candidates(nodes, prior, row, node, candidates)
    skips_refuted = settings[SOLVE] != 0 and not current.is_chance
    if current.is_chance:  # keeps the visits in proportion to the probabilities (Antonoglou et al. 2022, appendix)
        for index in range(count):
            entry = candidates[index]
            entry.exploit = 0.0
            entry.explore = entry.score = entry.prior / (1 + entry.visits)
    elif not settings[IS_GUMBEL]:
        _score_puct(candidates, count, current.visits, current.value, settings)
    elif count:
        complete_q(candidates, count, int(settings[ACTION_COUNT]), current.estimate)
        if node == 0:
            considered = min(int(settings[CONSIDERED]), current.action)
            required = _get_halving_visits(considered, int(settings[SIMULATIONS]), count_new_visits(nodes, row, 0))
            skips_refuted = current.is_proven != 0  # until then, the schedule needs each of its actions
            for index in range(count):
                entry = candidates[index]
                is_due = skips_refuted | (count_new_visits(nodes, row, entry.node) == required)
                entry.explore = noisy_logits[row, entry.action]
                entry.score = entry.exploit + entry.explore if is_due else -np.inf
        else:
            improve_policy(candidates, count, current.untried_prior)
            for index in range(count):
                candidates[index].explore = -candidates[index].visits / current.visits
                candidates[index].score = candidates[index].exploit + candidates[index].explore
    if skips_refuted:
        for index in range(count):
            if is_refuted(nodes, settings, row, node, candidates[index].node):
                candidates[index].score = -np.inf
    return count, find_best(candidates, count, get_tie_offset(nodes, settings, row, node))
