"""Games of OpenSpiel and PettingZoo.

Their states are objects that an observation does not determine. So a board is the observation, followed by the actions
and outcomes that led to it, from which the state is rebuilt. Networks see only the observation.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from workbench.core.checks import Count, validate_arguments
from workbench.core.extras import require_extra
from workbench.envs.games import Game

_CACHE_BYTES, _STATE_BYTES = 100e6, 2000


class _Position(NamedTuple):
    state: Any
    observation: Any
    player: int = 0
    """The player to move. A chance node has the perspective of player 0."""
    score: float = 0.0
    """The sum of player 0's rewards."""
    over: bool = False
    legal: Any = ()
    """The legal actions."""
    chance: Sequence[tuple[int, float]] = ()
    """The outcomes of a chance node, with their probabilities."""


class _Simulator(ABC):
    """Maps histories to positions, and caches the latest. Games share it, so that they hold only their arguments."""

    actions: int
    players: int
    outcomes, max_return, max_length = 0, math.inf, math.inf

    def __init__(self) -> None:
        self._positions: OrderedDict[bytes, _Position] = OrderedDict()
        self._lock = threading.Lock()

    @abstractmethod
    def compute_position(self, history: list[int], parent: _Position | None) -> _Position:
        """`parent` is the position before the last edge of `history`, if it is at hand."""

    def get_position(self, history: np.ndarray, parent: _Position | None = None) -> _Position:
        """`history` [H] has each edge plus 1, and then zeros."""
        if (position := self._positions.get(key := history.tobytes())) is None:
            with self._lock:  # runs in threads share the simulator
                position = self._positions[key] = self.compute_position((history[history > 0] - 1).tolist(), parent)
                if len(self._positions) * (len(key) + position.observation.nbytes + _STATE_BYTES) > _CACHE_BYTES:
                    self._positions.popitem(last=False)
        return position


@lru_cache(8)
def _load_simulator(simulator_class: Callable[[Any], _Simulator], source: Hashable) -> _Simulator:
    return simulator_class(source)


class _ExternalGame(Game):
    """A board is the observation, the player to move, whether it is a chance node, and the history."""

    _simulator_class: Callable[[Any], _Simulator]
    feature_count: int

    def __init__(self, source: Hashable, max_moves: int) -> None:
        self.source = source
        simulator = self._get_simulator()
        self.actions, self.players, self.outcomes = simulator.actions, simulator.players, simulator.outcomes
        self.max_return, self.max_moves = simulator.max_return, int(min(max_moves, simulator.max_length))
        self.feature_count = simulator.get_position(np.zeros(self.max_moves, np.int32)).observation.size + 2

    def start(self) -> np.ndarray:
        histories = np.zeros((1, self.max_moves), np.int32)
        return self._create_boards([self._get_simulator().get_position(histories[0])], histories)[0]

    def legal(self, boards: np.ndarray) -> np.ndarray:
        legal = np.zeros((len(boards), self.actions), bool)
        for row, position in enumerate(self._get_positions(boards)):
            legal[row].put(position.legal, True)
        return legal

    def play(self, boards: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        parents, histories = self._get_positions(boards), self._get_histories(boards)
        lengths = np.count_nonzero(histories, 1)
        histories[np.arange(len(boards)), lengths] = np.add(actions, 1)
        positions = list(map(self._get_simulator().get_position, histories, parents))
        gains = np.array([new.score - old.score for old, new in zip(parents, positions, strict=True)])
        movers, players = (np.array([position.player for position in group]) for group in (parents, positions))
        over = np.array([position.over for position in positions]) | (lengths + 1 == self.max_moves)
        return self._create_boards(positions, histories), gains * (1 - 2 * movers), over, movers == players

    apply_chance = play  # type: ignore[assignment]

    def get_chance_probabilities(self, boards: np.ndarray) -> np.ndarray:
        probabilities, rows = np.zeros((len(boards), self.outcomes)), np.flatnonzero(boards[:, self.feature_count - 1])
        for row, position in zip(rows, self._get_positions(boards[rows]), strict=True):
            probabilities[row].put(*zip(*position.chance, strict=True))
        return probabilities

    def cell(self, board: np.ndarray, action: int) -> None:
        return None

    def get_state(self, board: np.ndarray) -> Any:
        """Return the library's own state for `board`. It is shared, so do not modify it."""
        return self._get_positions(np.asarray(board)[None])[0].state

    def _get_simulator(self) -> _Simulator:
        return _load_simulator(type(self)._simulator_class, self.source)

    def _get_histories(self, boards: np.ndarray) -> np.ndarray:
        return boards[:, self.feature_count :].astype(np.int32)

    def _get_positions(self, boards: np.ndarray) -> list[_Position]:
        return list(map(self._get_simulator().get_position, self._get_histories(boards)))

    def _create_boards(self, positions: list[_Position], histories: np.ndarray) -> np.ndarray:
        observations = np.array([position.observation for position in positions]).reshape(len(positions), -1)
        flags = [(position.player, bool(position.chance)) for position in positions]
        return np.concatenate((observations, flags, histories), 1, dtype=np.float32)


class _OpenSpiel(_Simulator):
    def __init__(self, name: str) -> None:
        require_extra("openspiel")
        import pyspiel

        super().__init__()
        if name.partition("(")[0] not in pyspiel.registered_names():  # its own error lists every game on stderr
            raise ValueError(f"OpenSpiel has no game {name!r}. pyspiel.registered_names() lists its games.")
        game = self._game = pyspiel.load_game(name)
        kind, kinds = game.get_type(), pyspiel.GameType
        self.actions, self.players = game.num_distinct_actions(), game.num_players()
        unsupported = {
            "simultaneous or mean-field moves": kind.dynamics != kinds.Dynamics.SEQUENTIAL,
            "imperfect information": kind.information != kinds.Information.PERFECT_INFORMATION,
            "chance events without probabilities": kind.chance_mode == kinds.ChanceMode.SAMPLED_STOCHASTIC,
            f"{self.players} players": self.players > 2,
            "rewards that are not zero-sum": self.players == 2 and kind.utility != kinds.Utility.ZERO_SUM,
            "no observation tensor": not kind.provides_observation_tensor,
        }
        if reasons := [reason for reason, applies in unsupported.items() if applies]:
            raise ValueError(f"OpenSpiel's {name} is not supported: it has {', and '.join(reasons)}")
        self.outcomes = game.max_chance_outcomes()
        self.max_length = math.inf if self.outcomes else game.max_game_length()
        if kind.reward_model == kinds.RewardModel.TERMINAL and self.players == 2:
            self.max_return = max(game.max_utility(), -game.min_utility())

    def compute_position(self, history: list[int], parent: _Position | None) -> _Position:
        state = self._game.new_initial_state() if parent is None else parent.state.clone()
        for edge in history if parent is None else history[-1:]:
            state.apply_action(edge)
        player, chance = state.current_player(), state.chance_outcomes() if state.is_chance_node() else ()
        observation = np.array(state.observation_tensor(max(player, 0)), np.float32)
        legal = np.array(state.legal_actions() if player >= 0 else (), np.int32)
        return _Position(state, observation, max(player, 0), state.returns()[0], state.is_terminal(), legal, chance)


class OpenSpielGame(_ExternalGame):
    """A turn-based game of perfect information for one player, or two with zero-sum rewards, such as "othello".

    Args:
        name: as `pyspiel.load_game` takes it, such as "pig(winscore=20)".
        max_moves: a game ends after this many moves and chance events, with the rewards so far.
    """

    state_type = "wb.OpenSpielGame"
    _simulator_class = _OpenSpiel

    @validate_arguments
    def __init__(self, name: str, max_moves: Count = 300) -> None:
        super().__init__(name, max_moves)

    def describe_board(self, board: np.ndarray, player: int) -> str:
        return str(self.get_state(board))

    def move_name(self, board: np.ndarray, action: int) -> str:
        return self.get_state(board).action_to_string(action)

    def __repr__(self) -> str:
        return f"OpenSpiel {self.source}"


class _PettingZoo(_Simulator):
    _history: list[int]
    _scores: np.ndarray

    def __init__(self, create_env: Callable[[], Any]) -> None:
        super().__init__()
        env = self._env = create_env()
        if not hasattr(env, "agent_iter"):
            raise TypeError(f"PettingZooGame takes a function that makes a turn-based (AEC) env, not {env!r:.60}")
        self.name, self._agents = env.metadata.get("name", type(env).__name__), list(env.possible_agents)
        self.players, action_spaces = len(self._agents), [env.action_space(agent) for agent in self._agents]
        if env.metadata.get("is_parallelizable"):
            raise self._create_error("simultaneous moves")
        if self.players > 2:
            raise self._create_error(f"{self.players} players")
        if any(space != spaces.Discrete(getattr(action_spaces[0], "n", 1)) for space in action_spaces):
            raise self._create_error(f"the action spaces {action_spaces}, not one Discrete(n)")
        self.actions = int(action_spaces[0].n)
        games = [self._play_random_game(seed) for seed in (3, 2, 1, 0)]
        if not all(np.array_equal(game, games[0]) for game in games):
            raise self._create_error("random events, whose probabilities are not known")

    def compute_position(self, history: list[int], parent: _Position | None) -> _Position:
        """Envs cannot all be copied, so the one env is stepped on, or else replayed from its start."""
        env = self._env
        if history[: len(self._history)] != self._history:
            self._reset_env(0)
        # If a step raises, no history matches, and the next call resets the env.
        first, self._history = len(self._history), [-1]
        for action in history[first:]:
            env.step(action)
            self._scores += [env.rewards[agent] for agent in self._agents]
        self._history, agent = history, env.agent_selection
        if self.players == 2 and self._scores.sum():
            raise self._create_error(f"rewards that are not zero-sum: {self._scores.tolist()}")
        over = any(env.terminations.values()) or any(env.truncations.values())
        obs, mask = env.observe(agent), env.infos[agent].get("action_mask", np.ones(self.actions))
        if isinstance(obs, dict):
            obs, mask = obs["observation"], obs.get("action_mask", mask)
        obs, player = np.array(obs, np.float32), self._agents.index(agent)
        return _Position(obs, obs, player, self._scores[0], over, np.flatnonzero(mask))

    def _reset_env(self, seed: int) -> None:
        self._env.reset(seed=seed)
        self._history, self._scores = [], np.zeros(self.players)

    def _play_random_game(self, seed: int) -> list[np.ndarray]:
        """The observations of up to 20 moves, which depend on `seed` only if the env is random."""
        self._reset_env(seed)
        history: list[int] = []
        rng, positions = np.random.default_rng(0), [self.compute_position([], None)]
        while len(history) < 20 and not positions[-1].over:
            history = [*history, int(rng.choice(positions[-1].legal))]
            positions.append(self.compute_position(history, None))
        return [position.observation for position in positions]

    def _create_error(self, reason: str) -> ValueError:
        return ValueError(f"PettingZoo's {self.name} is not supported: it has {reason}")


class PettingZooGame(_ExternalGame):
    """A deterministic, turn-based PettingZoo env of perfect information, for one player or two with zero-sum rewards.

    Args:
        create_env: makes the AEC env, as `connect_four_v3.env` does.
        max_moves: a game ends after this many moves, with the rewards so far.
    """

    state_type = "wb.PettingZooGame"
    _simulator_class = _PettingZoo

    @validate_arguments
    def __init__(self, create_env: Callable[[], Any], max_moves: Count = 300) -> None:
        super().__init__(create_env, max_moves)

    def describe_board(self, board: np.ndarray, player: int) -> np.ndarray | str:
        """Two planes, of the mover's and the opponent's pieces, are drawn as a grid."""
        obs = self.get_state(board)
        if obs.ndim == 3 and obs.shape[2] == 2:
            return (obs[..., 0] - obs[..., 1]) * (1 - 2 * board[self.feature_count - 2])
        return np.array2string(obs, threshold=200)

    def __repr__(self) -> str:
        return f"PettingZoo {self._get_simulator().name}"  # type: ignore[attr-defined]
