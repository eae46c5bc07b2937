"""The env of every probe: a few states with linear rewards, and discrete or continuous actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ActionType = Literal["discrete", "continuous"]
STATE_COUNT = 9
"""The same for all probes, so that one custom network fits them all."""
ABSORBING_STATE = STATE_COUNT - 1
_ABSORBING_START_PROBABILITY = 0.1
_PENALTY_THRESHOLD, _PENALTY_SLOPE = 0.5, 2.0


@dataclass(frozen=True)
class State:
    """The reward is `bias + action_weight * a + feature_weight * x`, for the action a and the feature x in [-1, 1].

    The next feature is `-sign(action_weight) * a`, so that it trades off against the reward, or x if `action_weight`
    is 0. No action changes the episode's length, so an entropy bonus favours none of them.
    """

    bias: float = 0.0
    action_weight: float = 0.0
    feature_weight: float = 0.0
    has_feature: bool = False
    """Whether an episode that starts here has a random feature, rather than 0."""
    next_state: int = ABSORBING_STATE
    terminated: bool = True
    truncated: bool = False


def encode_observation(state_index: int, feature: float = 0.0) -> np.ndarray:
    """[STATE_COUNT + 1]: the one-hot state, and then the feature."""
    obs = np.zeros(STATE_COUNT + 1, np.float32)
    obs[state_index], obs[-1] = 1.0, feature
    return obs


class ProbeEnv(gym.Env[np.ndarray, Any]):
    """Starts in any of `states`. The discrete actions 0 and 1 stand for a = -1 and a = 1.

    Some episodes start in the absorbing state, whose reward is 0. An agent that bootstraps past termination thus
    learns a value of 0 for it, and fails only the probe that is meant for that bug.
    """

    def __init__(self, states: Sequence[State], action_type: ActionType) -> None:
        self.observation_space = spaces.Box(-1, 1, (STATE_COUNT + 1,), np.float32)
        self.action_space = spaces.Discrete(2) if action_type == "discrete" else spaces.Box(-1, 1, (1,), np.float32)
        self._states, self._is_discrete = states, action_type == "discrete"
        self._state, self._feature = State(), 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        absorbing_sample, state_sample, feature_sample = self.np_random.random(3).tolist()
        if absorbing_sample < _ABSORBING_START_PROBABILITY:
            return self._enter_state(ABSORBING_STATE, 0.0), {}
        index = int(state_sample * len(self._states))
        feature = (1.0 if feature_sample < 0.5 else -1.0) if self._states[index].has_feature else 0.0
        return self._enter_state(index, feature), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        state, feature = self._state, self._feature
        signed_action = 2.0 * int(action) - 1 if self._is_discrete else float(action[0])
        reward = state.bias + state.action_weight * signed_action + state.feature_weight * feature
        if state.action_weight:
            feature = -signed_action if state.action_weight > 0 else signed_action
            if not self._is_discrete:
                # With the optimum at a bound, a tanh would saturate before the critic has converged, and stay so.
                reward -= _PENALTY_SLOPE * max(abs(signed_action) - _PENALTY_THRESHOLD, 0.0)
        return self._enter_state(state.next_state, feature), reward, state.terminated, state.truncated, {}

    def _enter_state(self, index: int, feature: float) -> np.ndarray:
        self._state, self._feature = (State(), 0.0) if index == ABSORBING_STATE else (self._states[index], feature)
        return encode_observation(index, self._feature)
