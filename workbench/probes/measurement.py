"""Compares trained agents' greedy actions and values with the expected ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.agents import Agent
from workbench.agents.recall import PolicyState
from workbench.probes.definitions import ActionCheck, Check, Query, ValueCheck
from workbench.probes.env import ActionType, encode_observation
from workbench.probes.report import ProbeResult

_ACTION_MARGIN = 0.1


def has_values(agent: Agent) -> bool:
    return agent.predict_value(_create_input(agent, Query(0))) is not None


def evaluate_check(check: Check, agents: Sequence[Agent], action_type: ActionType) -> ProbeResult:
    """`agents` has one agent for each env of the check's task."""
    if isinstance(check, ValueCheck):
        quantity, (expected, actual, passed) = "value difference", _compare_values(check, agents)
    else:
        quantity, (expected, actual, passed) = "greedy action", _compare_actions(check, agents, action_type)
    return ProbeResult(
        check.probe, action_type, quantity, expected, actual, passed, "" if passed else check.implication
    )


def _compare_values(check: ValueCheck, agents: Sequence[Agent]) -> tuple[str, str, bool]:
    first, second = (_query_agent(agents, "predict_value", query) for query in check.queries)
    passed = abs(first - second - check.expected) <= check.tolerance
    return f"{check.expected:.2f} ± {check.tolerance:.2f}", f"{first - second:z.2f}", passed


def _compare_actions(check: ActionCheck, agents: Sequence[Agent], action_type: ActionType) -> tuple[str, str, bool]:
    actions = [_query_agent(agents, "greedy", query) for query in check.queries]
    if action_type == "discrete":
        indices = [int(sign > 0) for sign in check.expected]
        return ", ".join(map(str, indices)), ", ".join(f"{action:g}" for action in actions), actions == indices
    expected = ", ".join(f"{'>' if sign > 0 else '<'} {sign * _ACTION_MARGIN}" for sign in check.expected)
    passed = all(action * sign > _ACTION_MARGIN for action, sign in zip(actions, check.expected, strict=True))
    return expected, ", ".join(f"{action:.2f}" for action in actions), passed


def _query_agent(agents: Sequence[Agent], method_name: str, query: Query) -> float:
    agent = agents[query.env_index]
    output = np.asarray(getattr(agent, method_name)(_create_input(agent, query)))
    if output.size != 1:
        raise ValueError(f"{method_name} returned shape {list(output.shape)} for 1 observation; expected 1 number")
    return float(output.item())


def _create_input(agent: Agent, query: Query) -> Any:
    """A batch of 1, as at the start of an episode: with the agent's frame stack or empty memory."""
    return PolicyState.of(agent).push(encode_observation(query.state_index, query.feature)[None], [0])
