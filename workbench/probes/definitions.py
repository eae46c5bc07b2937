"""The probes: their envs, the expected actions and values, and what a failure implies."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.probes.env import State

_PAYOUT = 2.0


class Query(NamedTuple):
    """An observation to put to the agent that was trained on the env with `env_index`."""

    state_index: int
    feature: float = 0.0
    env_index: int = 0


@dataclass(frozen=True)
class ActionCheck:
    """The greedy action at each of `queries` must have the sign in `expected`."""

    probe: str
    queries: tuple[Query, ...]
    expected: tuple[int, ...]
    implication: str
    needs_critic: bool = False


@dataclass(frozen=True)
class ValueCheck:
    """V(first query) - V(second query) must be near `expected`. An entropy bonus cancels in the difference."""

    probe: str
    queries: tuple[Query, Query]
    expected: float
    implication: str
    tolerance: float = 0.5


Check = ActionCheck | ValueCheck


@dataclass(frozen=True)
class ProbeTask:
    """One agent is trained on each of `envs`, from the same seed. A check may fail until `update_budget` is spent."""

    envs: tuple[tuple[State, ...], ...]
    checks: tuple[Check, ...]
    initial_update_count: int = 25
    """Updates before the first evaluation."""
    update_budget: int = 800


def create_tasks(gamma: float) -> list[ProbeTask]:
    """In order of dependence: a bug that fails one task may also fail the later ones."""
    # With opposite rewards and equal initial weights, an agent that does not learn cannot pass by chance.
    in_both_envs = (Query(0), Query(0, env_index=1))
    value_loss = ValueCheck(
        "value loss",
        in_both_envs,
        2.0,
        "The value does not converge to a constant reward. Check the value loss, its sign and its optimiser.",
    )
    policy_update = ActionCheck(
        "policy update",
        in_both_envs,
        (1, -1),
        "The greedy action is not the one with the higher immediate reward. Check the signs of the reward and the "
        "losses, the optimisers, and greedy.",
    )
    ignores_observation = "do not depend on the observation. Check the networks' inputs, and the shapes in the loss."
    observation_checks = (
        ActionCheck("observation dependence", (Query(0), Query(1)), (1, -1), f"The actions {ignores_observation}"),
        ValueCheck("observation dependence", (Query(2), Query(3)), 2.0, f"The values {ignores_observation}"),
    )
    observation_states = (State(action_weight=1), State(action_weight=-1), State(bias=1), State(bias=-1))
    return [
        ProbeTask(((State(bias=1),), (State(bias=-1),)), (value_loss,)),
        ProbeTask(((State(action_weight=1),), (State(action_weight=-1),)), (policy_update,)),
        ProbeTask((observation_states,), observation_checks),
        _create_bootstrap_task(gamma),
    ]


def _create_bootstrap_task(gamma: float) -> ProbeTask:
    """Every state leads to state 0, whose reward is `_PAYOUT * x`. An action costs reward now, and sets that x.

    The three probes share one env because an agent passes the termination probe trivially until its target network
    has learnt state 0, which the other two require.
    """
    # On either side of the discounted payout, and near enough for the runner's stopping rule.
    low_cost, high_cost = _PAYOUT * 0.65 * gamma, _PAYOUT * 1.35 * gamma
    continuing = State(next_state=0, terminated=False)
    terminating, truncating = replace(continuing, terminated=True), replace(continuing, truncated=True)
    states = (
        State(feature_weight=_PAYOUT, has_feature=True),
        replace(continuing, action_weight=-low_cost),
        replace(continuing, action_weight=-high_cost),
        # Mirrored, or one action would be best in all states at first, and a softmax would saturate.
        replace(terminating, action_weight=_PAYOUT * gamma / 2),
        replace(truncating, action_weight=_PAYOUT * gamma / 2),
        *(replace(state, has_feature=True) for state in (continuing, terminating, truncating)),
    )
    discounting = (
        "The next state's value is not weighted by gamma. Check that the target is reward + batch.discount * "
        "next_value, and that the target network is updated."
    )
    termination = "The agent bootstraps past termination. Use batch.discount, which is 0 there, in place of gamma."
    truncation = "The agent does not bootstrap at a truncation. Only batch.terminated may zero the next state's value."

    def create_value_check(probe: str, state_index: int, discount: float, implication: str) -> ValueCheck:
        queries = (Query(state_index, 1.0), Query(state_index, -1.0))
        return ValueCheck(probe, queries, 2 * _PAYOUT * discount, implication)

    checks = (
        ActionCheck("discounting", (Query(1), Query(2)), (1, -1), discounting),
        create_value_check("discounting", 5, gamma, discounting),
        ActionCheck("termination", (Query(3),), (1,), termination),
        create_value_check("termination", 6, 0.0, termination),
        ActionCheck("truncation", (Query(4),), (-1,), truncation, needs_critic=True),
        create_value_check("truncation", 7, gamma, truncation),
    )
    return ProbeTask((states,), checks, initial_update_count=50, update_budget=1600)
