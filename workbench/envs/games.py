"""Board game rules, vectorised over a batch of boards."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from workbench.core.checks import Count, Natural, validate_value

_MAX_CHANCE_EVENTS = 1000


class Game(ABC):
    """Subclass this with `actions`, `start`, `legal` and `play`.

    A board is one array with the whole position from the perspective of the player to move: by convention that player's
    pieces are positive and the opponent's negative.
    """

    actions: int
    """The number of actions A. Moves are integers in [0, A)."""
    players = 2
    """2, or 1 for a single-player puzzle."""
    max_moves = 500
    """A game is truncated after this many moves."""
    outcomes = 0
    """The number of chance outcomes C. Above 0, define `get_chance_probabilities` and `apply_chance`."""
    max_return = math.inf
    """A bound on the absolute sum of the remaining rewards. A search that proves this return has proven a win."""
    levels = 1
    """The largest magnitude of a cell that the default networks tell apart, unless random games reach a larger one."""
    feature_count: int | None = None
    """If set, AlphaZero's default network sees only this many leading cells of a board."""

    @abstractmethod
    def start(self) -> np.ndarray:
        """Return the initial board, without a batch axis."""

    @abstractmethod
    def legal(self, boards: np.ndarray) -> np.ndarray:
        """Return the legal-action mask [B, A] of `boards` [B, ...]. Rows of finished games are ignored."""

    @abstractmethod
    def play(self, boards: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Apply the legal moves `actions` [B]. Both arguments may be modified in place.

        Returns the boards from the next player's perspective, the mover's rewards [B], and the game-over flags [B].
        A game with extra turns always adds `keeps_turn` [B], true where the mover is also the next player.
        """

    def get_chance_probabilities(self, boards: np.ndarray) -> np.ndarray:
        """Return the outcomes' probabilities [B, C] on boards that await a chance event, and rows of 0 on others."""
        raise NotImplementedError(f"{self} has outcomes={self.outcomes}, so it needs get_chance_probabilities")

    def apply_chance(self, boards: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Like `play`, for the chance `outcomes` [B]. Without `keeps_turn`, the boards keep their perspective."""
        raise NotImplementedError(f"{self} has outcomes={self.outcomes}, so it needs apply_chance")

    def symmetries(self) -> Sequence[tuple[Any, Any]]:
        """Return pairs of a cell permutation and an action permutation under which the rules are invariant.

        A reflection, with one action per column, is `(np.arange(size).reshape(shape)[:, ::-1], np.arange(A)[::-1])`.
        """
        return ()

    def from_first_side(self, board: np.ndarray) -> np.ndarray:
        """For rendering: convert `board` from the second player's perspective to the first player's."""
        return -board

    def describe_board(self, board: np.ndarray, player: int) -> np.ndarray | str:
        """For rendering: the cells to draw, or a text, for `board` with `player` (0 or 1) to move."""
        return self.from_first_side(board) if player else board

    def cell(self, board: np.ndarray, action: int) -> int | None:
        """For rendering: the row-major index of `action`'s cell on the mover's `board`, or None to show a button."""
        return action if self.actions == board.size else None

    def move_name(self, board: np.ndarray, action: int) -> str:
        """For rendering: the label of `action`'s button."""
        return f"move {action}"

    @property
    def spaces(self) -> tuple[spaces.Box, spaces.Discrete[Any]]:
        """The observation and action spaces."""
        board = np.asarray(self.start())
        if board.dtype.kind not in "if" or not board.ndim:
            raise ValueError(f"{self}.start must return an array of signed integers or floats, not {board!r:.60}")
        bound = np.iinfo(board.dtype).max if board.dtype.kind == "i" else np.inf
        return spaces.Box(-bound, bound, board.shape, board.dtype.type), spaces.Discrete(self.actions)

    def __repr__(self) -> str:
        return type(self).__name__


class Transition(NamedTuple):
    """The results of B moves or chance events. `reward` is for the player whose perspective the old board had."""

    boards: np.ndarray
    reward: np.ndarray
    over: np.ndarray
    keeps_turn: np.ndarray

    @property
    def sign(self) -> np.ndarray:
        """[B]: converts a return from the new board's perspective to the old one's."""
        return np.where(self.keeps_turn, np.float32(1), np.float32(-1))


class Openings(NamedTuple):
    boards: np.ndarray
    move_counts: np.ndarray
    players: np.ndarray
    """[B]: 0 where the player who made the first move is to move, and otherwise 1."""


class Rules:
    """Wraps a `Game`, validating its results and converting them to fixed dtypes."""

    def __init__(self, game: Game) -> None:
        if not isinstance(game, Game):
            raise TypeError(f"Expected a wb.Game, not {game!r}")
        if not isinstance(getattr(game, "actions", None), int | np.integer) or game.actions < 1:
            raise ValueError(f"{game}.actions must be the number of moves, not {getattr(game, 'actions', None)!r}")
        validate_value(f"{game}.max_moves", game.max_moves, Count)
        validate_value(f"{game}.outcomes", game.outcomes, Natural)
        if game.players not in (1, 2):
            raise ValueError(f"{game}.players must be 1 or 2, not {game.players!r}")
        self.game, self._start = game, np.array(game.start(), game.spaces[0].dtype)
        if not all(np.array_equal(game.start(), self._start) for _ in range(8)):
            raise ValueError(f"{game}.start must return the same board each time; use opening_moves to vary it")
        pairs = [(np.arange(self._start.size), np.arange(game.actions)), *game.symmetries()]
        for symmetry_index, pair in enumerate(pairs):
            if any(
                not np.array_equal(np.sort(part, None), identity) for part, identity in zip(pair, pairs[0], strict=True)
            ):
                raise ValueError(f"Symmetry {symmetry_index - 1} of {game} must name each cell, and each action, once")
        self.cell_orders, self.action_orders = (np.array([np.ravel(pair[axis]) for pair in pairs]) for axis in (0, 1))
        """[S, cells] and [S, A], beginning with the identity."""
        self.levels = game.levels
        """At least the largest cell magnitude seen in random games, for integer boards."""
        self.has_extra_turns = False
        """Whether two players may fail to alternate."""
        self._is_validated = False
        self._validate_rules()
        self._is_validated = True

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` boards for the first move, after any chance events that precede it."""
        boards, flags = np.repeat(self._start[None], count, 0), np.zeros(count, bool)
        result = self._resolve_chance(Transition(boards, np.zeros(count, np.float32), flags, ~flags), rng)
        if result.over.any():
            raise ValueError(f"A chance event ended {self.game} before its first move")
        return result.boards

    @staticmethod
    def of(game: Game | Rules) -> Rules:
        return game if isinstance(game, Rules) else Rules(game)

    def boards(self, boards: Any) -> np.ndarray:
        """Return a copy of `boards` [B, ...] in the game's dtype."""
        if np.shape(boards)[1:] != self._start.shape:
            raise ValueError(
                f"Boards of {self.game} must have shape {['B', *self._start.shape]}, not {list(np.shape(boards))}"
            )
        return np.array(boards, self._start.dtype)

    def legal(self, boards: np.ndarray) -> np.ndarray:
        return self._check_shape("legal", "", self.game.legal(boards), (len(boards), self.game.actions), bool)

    def play(self, boards: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Transition:
        """Apply `actions` [B], and sample the chance events up to the next move."""
        return self._resolve_chance(self.apply_moves(boards, actions), rng)

    def apply_moves(self, boards: np.ndarray, actions: np.ndarray) -> Transition:
        return self._call_transition("play", boards, actions)

    def apply_edges(self, boards: np.ndarray, edges: np.ndarray) -> Transition:
        """Apply `edges` [B], each an outcome if its board awaits a chance event, and otherwise a move."""
        if not self.game.outcomes or not (is_chance := self.get_chance_probabilities(boards).any(1)).any():
            return self.apply_moves(boards, edges)
        result = Transition(np.empty_like(boards), np.empty(len(boards), np.float32), *np.empty((2, len(boards)), bool))
        for method, rows in (("apply_chance", is_chance), ("play", ~is_chance)):
            if rows.any():
                for target, part in zip(result, self._call_transition(method, boards[rows], edges[rows]), strict=True):
                    target[rows] = part
        return result

    def get_chance_probabilities(self, boards: np.ndarray, over: np.ndarray | None = None) -> np.ndarray:
        """Return [B, C], with rows of 0 where a player is to move or the game is `over` [B]."""
        method, shape = "get_chance_probabilities", (len(boards), self.game.outcomes)
        probabilities = self._check_shape(method, "", self.game.get_chance_probabilities(boards), shape, np.float64)
        if over is not None:
            probabilities = np.where(over[:, None], 0, probabilities)
        total = probabilities.sum(1)
        if not (is_valid := ((total == 0) | (abs(total - 1) < 1e-4)) & (probabilities.min(1) >= 0)).all():
            raise ValueError(
                f"{self.game}.{method} must return rows that are all 0, or probabilities that sum to 1, "
                f"not {probabilities[is_valid.argmin()]}"
            )
        return probabilities

    def sample_chance(self, boards: np.ndarray, probabilities: np.ndarray, rng: np.random.Generator) -> Transition:
        """Apply one chance event to `boards` [B, ...], whose outcomes have the `probabilities` [B, C]."""
        cumulative = probabilities.cumsum(1)
        outcomes = (cumulative <= rng.random((len(boards), 1)) * cumulative[:, -1:]).sum(1)
        return self._call_transition("apply_chance", boards, outcomes)

    def _resolve_chance(self, transition: Transition, rng: np.random.Generator) -> Transition:
        if not self.game.outcomes:
            return transition
        result = Transition(*(part.copy() for part in transition))
        for _ in range(_MAX_CHANCE_EVENTS):
            probabilities = self.get_chance_probabilities(result.boards, result.over)
            if not (rows := probabilities.any(1)).any():
                return result
            event = self.sample_chance(result.boards[rows], probabilities[rows], rng)
            result.reward[rows] += result.sign[rows] * event.reward
            result.boards[rows], result.over[rows] = event.boards, event.over
            result.keeps_turn[rows] = result.keeps_turn[rows] == event.keeps_turn
        raise ValueError(f"{self.game} had {_MAX_CHANCE_EVENTS} chance events in a row, without a move")

    def _call_transition(self, method: str, boards: np.ndarray, edges: np.ndarray) -> Transition:
        """Call `Game.play` or `Game.apply_chance` without modifying the arguments."""
        result, shape = getattr(self.game, method)(self.boards(boards), edges.copy()), edges.shape
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            raise TypeError(f"{self.game}.{method} must return (boards, rewards, over), and may add keeps_turn")
        next_boards = self._check_shape(method, "boards of ", result[0], boards.shape, self._start.dtype)
        if next_boards is not result[0] and not np.allclose(next_boards, result[0]):
            raise ValueError(
                f"{self.game}.{method} returned boards that {next_boards.dtype}, the dtype of start(), cannot hold"
            )
        reward = self._check_shape(method, "rewards of ", result[1], shape, np.float32)
        over = self._check_shape(method, "`over` of ", result[2], shape, bool)
        if len(result) == 3 or self.game.players == 1:
            return Transition(next_boards, reward, over, np.full(shape, self.game.players == 1 or method != "play"))
        if self._is_validated and not self.has_extra_turns:
            raise TypeError(f"{self.game}.{method} must return keeps_turn from every call, or from none")
        self.has_extra_turns = True
        return Transition(
            next_boards, reward, over, self._check_shape(method, "keeps_turn of ", result[3], shape, bool)
        )

    def require_legal(self, boards: np.ndarray, actions: np.ndarray) -> None:
        in_range = (actions >= 0) & (actions < self.game.actions)
        is_legal = in_range & self.legal(boards)[np.arange(len(boards)), actions * in_range]
        if not is_legal.all():
            raise ValueError(f"Move {actions[is_legal.argmin()]} is not legal in row {is_legal.argmin()}")

    def sample_legal_moves(self, boards: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        legal = self.legal(boards)
        if not legal.any(1).all():
            raise ValueError(
                f"{self.game} has no legal move on a board that is not over:\n{boards[legal.any(1).argmin()]}"
            )
        return np.where(legal, rng.random(legal.shape), -1).argmax(1)

    def sample_openings(self, lengths: np.ndarray, rng: np.random.Generator) -> Openings:
        """Play up to `lengths` [B] random moves from the start, none of which ends a game."""
        openings = Openings(self.start(len(lengths), rng), *np.zeros((2, len(lengths)), int))
        boards, move_counts, players = openings
        for move in range(lengths.max()):
            next_boards, _, over, keeps_turn = self.play(boards, self.sample_legal_moves(boards, rng), rng)
            is_active = (lengths > move) & ~over
            boards[is_active] = next_boards[is_active]
            move_counts += is_active
            players ^= is_active & ~keeps_turn
        return openings

    def transform_boards(self, boards: np.ndarray, symmetry: np.ndarray) -> np.ndarray:
        """Transform `boards` [B, ...] or [B, T, ...] by the symmetries with indices `symmetry` [B]."""
        cells = boards.reshape(len(boards), -1, self._start.size)
        return np.take_along_axis(cells, self.cell_orders[symmetry, None], 2).reshape(boards.shape)

    def transform_policies(self, policies: np.ndarray, symmetry: np.ndarray) -> np.ndarray:
        """Transform `policies` [B, T, A] by the symmetries with indices `symmetry` [B]."""
        return np.take_along_axis(policies, self.action_orders[symmetry, None], 2)

    def transform_moves(self, moves: np.ndarray, symmetry: np.ndarray) -> np.ndarray:
        """Transform `moves` [B, T] by the symmetries with indices `symmetry` [B]."""
        return self.action_orders.argsort(1)[symmetry[:, None], moves]

    def _check_shape(self, method: str, part: str, value: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if np.shape(value) != shape:
            raise ValueError(f"{self.game}.{method} must return {part}shape {list(shape)}, not {list(np.shape(value))}")
        return np.asarray(value, dtype)

    def _validate_rules(self, moves: int = 60) -> None:
        """Check symmetries and determinism on random games. A wrong symmetry would only show as poor learning."""
        rng, symmetry = np.random.default_rng(0), np.arange(8 * len(self.cell_orders)) // 8
        boards = self.start(len(symmetry), rng)
        for _ in range(moves):
            if boards.dtype.kind == "i":
                self.levels = max(self.levels, int(abs(boards).max()))
            action, transformed = self.sample_legal_moves(boards, rng), self.transform_boards(boards, symmetry)
            matches = (
                self.legal(transformed) == self.transform_policies(self.legal(boards)[:, None], symmetry)[:, 0]
            ).all(1)
            result = self.apply_moves(boards, action)
            if matches.all():
                results = self.apply_moves(transformed, self.transform_moves(action[:, None], symmetry)[:, 0])
                for actual, expected in zip(
                    results, (self.transform_boards(result.boards, symmetry), *result[1:]), strict=True
                ):
                    matches &= np.isclose(actual, expected).reshape(len(expected), -1).all(1)
            if not matches.all():
                symmetry_index = symmetry[matches.argmin()] - 1
                raise ValueError(
                    f"Symmetry {symmetry_index} of {self.game} changes the rules"
                    if symmetry_index >= 0
                    else f"{self.game} gave two results for one move; its rules must be deterministic, and finite. "
                    "For random events, define outcomes, get_chance_probabilities and apply_chance."
                )
            boards, _, over, _ = self._resolve_chance(result, rng)
            boards = np.where(over.reshape(-1, *[1] * self._start.ndim), self.start(len(boards), rng), boards)
