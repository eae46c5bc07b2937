"""Board games as envs, for play against an opponent and for self-play."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from workbench.core.checks import Natural, validate_arguments, validate_value
from workbench.core.state import make_state_keys
from workbench.envs.game_2048 import Game2048
from workbench.envs.games import Game, Openings, Rules, Transition
from workbench.envs.in_a_row import ConnectFour, TicTacToe
from workbench.envs.infos import NO_INFO, InfoColumns
from workbench.envs.scoring import create_task_ends
from workbench.envs.source import AnyEnv, EnvSource
from workbench.envs.stepping import Envs, Outcome

Opponent = Callable[[np.ndarray], int] | Literal["random"] | None
_BUILT_IN: dict[str, type[Game]] = {"tictactoe": TicTacToe, "connectfour": ConnectFour, "connect4": ConnectFour}
_BUILT_IN |= {"2048": Game2048, "game2048": Game2048}
_EVALUATION_OPENING_LENGTHS = (2, 4)
_MAX_OPENING_ATTEMPTS = 20
_is_evaluating = ContextVar("is_evaluating", default=False)


@contextmanager
def vary_openings() -> Iterator[None]:
    """In this context a `GameEnv` without a random opponent opens with random moves, so that its games differ."""
    token = _is_evaluating.set(True)
    try:
        yield
    finally:
        _is_evaluating.reset(token)


def resolve_game(env: Any) -> Game | None:
    """Return the game for an instance, a class, or a built-in name or Gymnasium id. Otherwise return None."""
    if isinstance(env, str):
        env = _BUILT_IN.get(re.sub(r"^workbench/(.*)-v0$|[-_ ]", r"\1", env.lower()))
    if isinstance(env, type) and issubclass(env, Game):
        return env()
    return env if isinstance(env, Game) else None


class GameEnv(gym.Env[np.ndarray, int]):
    """One side of a game. The reward is the agent's minus the opponent's, and `info` has the `action_mask`.

    Without an opponent, in a game with extra turns, `info` also says whether the mover `keeps_turn`.

    Args:
        game: a `Game`, its class, or the name of a built-in one.
        opponent: "random"; a function from a board, as the opponent sees it, to a move; or None, and the agent
            moves for both sides and gets each mover's reward.
        side: 0 to move first and 1 to move second. By default it is sampled for each game.
        opening_moves: each game begins with up to this many random moves. By default there are none, except in
            evaluation without a random opponent, where there are 2 to 4.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012
    _owed: float

    def __init__(
        self,
        game: Any,
        opponent: Opponent = "random",
        side: int | None = None,
        render_mode: str | None = None,
        *,
        opening_moves: int | None = None,
    ) -> None:
        if not (opponent in (None, "random") or callable(opponent)) or side not in (None, 0, 1):
            raise ValueError(
                f"opponent must be 'random', a function or None, and side 0 or 1, not {opponent!r}, {side!r}"
            )
        self.rules = game if isinstance(game, Rules) else Rules(resolve_game(game) or game)
        self.game, self.side, self.render_mode = self.rules.game, side, render_mode
        self.opponent = opponent if self.game.players == 2 else None
        self.opening_moves = validate_value("opening_moves", opening_moves, Natural | None)
        self.observation_space, self.action_space = self.game.spaces

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(_MAX_OPENING_ATTEMPTS):
            self._begin_game(self._sample_opening())
            # The opponent may end the game before the agent has moved. If that is by luck, skipping it is a bias.
            if not self._over or self.game.outcomes:
                break
        else:
            self._begin_game(self._create_start())
        return self._boards[0].copy(), self._create_info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        mover = self._player
        reward, self._owed = (0.0 if self._over else self._apply_move(action)) - self._owed, 0.0
        reward -= self._play_opponent_moves(mover)
        truncated, info = not self._over and self._moves >= self.game.max_moves, self._create_info()
        if self.opponent is None and self.rules.has_extra_turns:
            info["keeps_turn"] = self._player == mover
        return self._boards[0].copy(), reward, self._over, truncated, info

    def render(self) -> Any:
        from workbench.envs.board_pictures import render_board  # spares every other run the import of Pillow

        return render_board(self.game.describe_board(self._boards[0], self._player))

    def _begin_game(self, opening: Openings) -> None:
        self._boards, self._moves, self._player = opening.boards, int(opening.move_counts[0]), int(opening.players[0])
        self._over, self._owed = False, 0.0
        if self.opponent is not None:
            self._owed = self._play_opponent_moves(self.np_random.integers(2) if self.side is None else self.side)
        if self._over:  # the agent needs a board with a legal move, which `step` ignores
            self._boards = opening.boards

    def _create_start(self) -> Openings:
        return self.rules.sample_openings(np.zeros(1, int), self.np_random)

    def _sample_opening(self) -> Openings:
        """The one position that a game starts from."""
        start, min_length, max_length = self._create_start(), 0, self.opening_moves
        if max_length is None and _is_evaluating.get() and self.game.players == 2 and self.opponent != "random":
            min_length, max_length = _EVALUATION_OPENING_LENGTHS
        if not max_length:
            return start
        # A random opening is unbiased only if the side is sampled too. For a fixed side, the opponent's self-play must
        # have the same result from the opening as from the initial board. With chance, one game would not show that.
        must_balance = self.side is not None and callable(self.opponent) and not self.game.outcomes
        expected = self._compute_rollout_result(start) if must_balance else None
        for _ in range(_MAX_OPENING_ATTEMPTS):
            length = self.np_random.integers(min_length, max_length + 1, size=1)
            opening = self.rules.sample_openings(length, self.np_random)
            if not must_balance or self._compute_rollout_result(opening) == expected:
                return opening
        return start

    def _compute_rollout_result(self, opening: Openings) -> float:
        """The sign of the first player's return if the opponent plays both sides from `opening`."""
        assert callable(self.opponent)
        boards, sign, total = opening.boards, 1 - 2 * opening.players[0], 0.0
        for _ in range(opening.move_counts[0], self.game.max_moves):
            actions = np.array([self.opponent(boards[0].copy())], np.int64)
            self.rules.require_legal(boards, actions)
            result = self.rules.play(boards, actions, self.np_random)
            boards, sign, total = result.boards, sign * result.sign[0], total + sign * result.reward[0]
            if result.over[0]:
                break
        return float(np.sign(total))

    def _play_opponent_moves(self, side: Any) -> float:
        """Play until the agent, on `side`, is to move. Return the opponent's rewards."""
        total = 0.0
        while (
            self.opponent is not None and self._player != side and not self._over and self._moves <= self.game.max_moves
        ):
            if callable(self.opponent):
                total += self._apply_move(self.opponent(self._boards[0].copy()))
            else:
                total += self._apply_move(self.rules.sample_legal_moves(self._boards, self.np_random)[0])
        return total

    def _apply_move(self, action: Any) -> float:
        actions = np.array([action], np.int64)
        self.rules.require_legal(self._boards, actions)
        self._boards, reward, over, keeps_turn = self.rules.play(self._boards, actions, self.np_random)
        self._over, self._moves, self._player = bool(over[0]), self._moves + 1, self._player ^ (not keeps_turn[0])
        return float(reward[0])

    def _create_info(self) -> dict[str, Any]:
        legal = np.ones(self.game.actions, bool) if self._over else self.rules.legal(self._boards)[0]
        return {"action_mask": legal.astype(np.int8)}


class SelfPlay(EnvSource):
    """Pass this to a `Collector` as its env, and the agent plays both sides of many games in parallel.

    Evaluation is against a random player, on either side. A watched game is the agent against itself.

    Args:
        opening_moves: each game begins with up to this many random moves, which are not stored. They cover
            positions that the agent's own policy would never reach.
    """

    @validate_arguments
    def __init__(self, game: Game, opening_moves: Natural = 0) -> None:
        self.rules, self.opening_moves = Rules(game), opening_moves
        super().__init__(partial(GameEnv, self.rules))
        self.name = repr(game)

    def create_training_envs(self, count: int | None) -> Envs:
        envs_class = _ExtraTurnEnvs if self.rules.has_extra_turns else _SelfPlayEnvs
        return envs_class(self.rules, count or 1, self.opening_moves)

    def create_spare(self, index: int = 0, render: bool = False) -> AnyEnv:
        return GameEnv(self.rules, None, render_mode="rgb_array") if render else GameEnv(self.rules)


class _SelfPlayEnvs(Envs):
    """A batch of self-play games. A step is one move, and its reward is the mover's."""

    state_keys = make_state_keys(
        "rules",
        "count",
        "opening_moves",
        "observation_space",
        "action_space",
        "players",
        "rng",
        "obs",
        "began",
        "info",
        "moves",
    )

    def __init__(self, rules: Rules, count: int, opening_moves: int) -> None:
        self.rules, self.count, self.opening_moves = rules, count, opening_moves
        self.observation_space, self.action_space = rules.game.spaces
        self.players = rules.game.players
        self.rng = np.random.default_rng()

    def reset(self, seed: int | None) -> None:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.obs, self.began = self._sample_openings(self.count), list(range(self.count))
        self.info: list[dict[str, Any]] = [{} for _ in range(self.count)]
        self.moves = np.zeros(self.count, int)

    def step(self, action: Any) -> Outcome:
        self.rules.require_legal(self.obs, action)
        next_boards, reward, over, _ = result = self.rules.play(self.obs, action, self.rng)
        info, task_reward = self._describe_moves(result)
        self.moves += 1
        truncated = ~over & (self.moves >= self.rules.game.max_moves)
        self.obs, self.began = next_boards.copy(), np.flatnonzero(over | truncated).tolist()
        if self.began:
            self.obs[self.began], self.moves[self.began] = self._sample_openings(len(self.began)), 0
        ends = create_task_ends(self.began)
        return Outcome(None, next_boards, reward.astype(np.float64), over, truncated, info, task_reward, ends)

    def masks(self) -> np.ndarray:
        return self.rules.legal(self.obs).copy()

    def close(self) -> None:
        pass

    def _sample_openings(self, count: int) -> np.ndarray:
        return self.rules.sample_openings(self.rng.integers(self.opening_moves + 1, size=count), self.rng).boards

    def _describe_moves(self, result: Transition) -> tuple[InfoColumns, np.ndarray]:
        """The `info` and the `task_reward` [N] of the latest moves."""
        return NO_INFO, result.reward.astype(np.float64)


class _ExtraTurnEnvs(_SelfPlayEnvs):
    """Stores `keeps_turn` with each step. Scoring assumes alternation, so each extra turn negates later scores."""

    state_type = "wb.ExtraTurnEnvs"
    state_keys = _SelfPlayEnvs.state_keys | make_state_keys("signs")

    def __init__(self, rules: Rules, count: int, opening_moves: int) -> None:
        super().__init__(rules, count, opening_moves)
        self.signs = np.ones(count)

    def _describe_moves(self, result: Transition) -> tuple[InfoColumns, np.ndarray]:
        signs = np.where(self.moves == 0, 1.0, self.signs)
        self.signs = signs * -result.sign
        return InfoColumns({("keeps_turn",): (result.keeps_turn, np.ones(self.count, bool))}), signs * result.reward
