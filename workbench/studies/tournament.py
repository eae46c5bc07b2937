"""Round-robin tournaments of a two-player game, with Elo ratings."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from workbench.agents import Agent
from workbench.assembly import load
from workbench.core.checks import Count, Natural, validate_arguments
from workbench.envs.games import Openings, Rules
from workbench.envs.self_play import resolve_game
from workbench.training.run import Run

Player = Callable[[np.ndarray], np.ndarray]
"""From boards [B, ...] to moves [B]."""
_ELO_PER_LOGIT = 400 / math.log(10)


@dataclass(frozen=True, repr=False)
class Tournament:
    """The result of `run_tournament`. As the result of a cell, it shows its `table`."""

    names: list[str]
    games: pd.DataFrame
    """One row for each game: the names `first` and `second`, `first`'s `score` (1, 0.5 or 0), and its `moves`."""

    def table(self, anchor: str | None = None, confidence: float = 0.95) -> pd.DataFrame:
        """Each player's `elo` with its interval from `low` to `high`, and its results. The strongest comes first.

        Ratings are relative to the player `anchor`, or else to their mean.
        """
        if anchor is not None and anchor not in self.names:
            raise ValueError(f"anchor must be one of {self.names}, not {anchor!r}")
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, not {confidence!r}")
        wins, draws, count = self._count_results(1), self._count_results(0.5), len(self.names)
        ratings, covariance = fit_ratings(wins + draws / 2)
        contrast = np.eye(count) - (1 / count if anchor is None else np.eye(count)[self.names.index(anchor)])
        elo, margin = (
            contrast @ ratings,
            ndtri(0.5 + confidence / 2) * np.diag(contrast @ covariance @ contrast.T) ** 0.5,
        )
        columns = {"elo": elo, "low": elo - margin, "high": elo + margin}
        columns |= {"wins": wins.sum(1), "draws": draws.sum(1), "losses": wins.sum(0)}
        table = pd.DataFrame(columns, pd.Index(self.names, name="player"))
        return table.sort_values("elo", ascending=False).round().astype(int)

    def get_scores(self) -> pd.DataFrame:
        """The mean score of each row's player against each column's."""
        points = self._count_results(1) + self._count_results(0.5) / 2
        return pd.DataFrame(points, self.names, self.names) / (points + points.T)

    def _count_results(self, score: float) -> np.ndarray:
        """[P, P]: the games in which the row's player had `score` against the column's."""
        first, second = (pd.Index(self.names).get_indexer(self.games[side]) for side in ("first", "second"))
        counts, scores = np.zeros((len(self.names),) * 2, int), self.games["score"].to_numpy()
        np.add.at(counts, (first, second), scores == score)
        np.add.at(counts, (second, first), scores == 1 - score)
        return counts

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table().to_html()


def fit_ratings(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Elo ratings [P] with mean 0, and their covariance [P, P], from each pair's `points` [P, P].

    They maximise the Bradley-Terry likelihood, by Newton's method. One virtual draw for each pair keeps the rating of
    an unbeaten player finite. The covariance is the inverse of the Fisher information.
    """
    points, ratings = points + 0.5 * (1 - np.eye(len(points))), np.zeros(len(points))
    for _ in range(200):
        probabilities, counts = expit(ratings[:, None] - ratings), points + points.T
        weights = counts * probabilities * (1 - probabilities)
        covariance = np.linalg.pinv(np.diag(weights.sum(1)) - weights, rtol=1e-10, hermitian=True)
        step = covariance @ (points - counts * probabilities).sum(1)
        ratings += step / max(1, abs(step).max())
        if abs(step).max() < 1e-9:
            break
    return _ELO_PER_LOGIT * ratings, _ELO_PER_LOGIT**2 * covariance


@validate_arguments
def run_tournament(
    game: Any, players: Mapping[str, Any], games: Count = 100, *, opening_moves: Natural = 4, seed: Natural = 0
) -> Tournament:
    """Play `games` games between each pair of `players`. Each opening is played twice, once from either side.

    Args:
        game: a `Game` for two players, its class, or the name of a built-in one.
        players: by name, each a run, an agent, the directory of a checkpoint, a function from a board to a move,
            or "random". Agents play greedily.
        opening_moves: an opening has from half this many random moves to this many.
    """
    rules, rng = Rules(resolve_game(game) or game), np.random.default_rng(seed)
    if rules.game.players != 2:
        raise ValueError(f"A tournament needs a game for two players, but {rules.game} has players=1")
    if len(players) < 2 or games % 2:
        raise ValueError(f"A tournament needs at least 2 players and an even games, not {len(players)} and {games}")
    movers = {name: _create_player(name, player, rules, rng) for name, player in players.items()}
    openings = rules.sample_openings(rng.integers(opening_moves // 2, opening_moves + 1, games // 2), rng)
    openings, sides = Openings(*(np.concatenate((part, part)) for part in openings)), np.arange(games) * 2 // games
    tables = []
    for pair in combinations(movers, 2):
        scores, move_counts = _play_games(rules, {name: movers[name] for name in pair}, openings, sides, rng)
        first, second = np.array(pair)[sides], np.array(pair)[1 - sides]
        tables.append(pd.DataFrame({"first": first, "second": second, "score": scores, "moves": move_counts}))
    return Tournament(list(players), pd.concat(tables, ignore_index=True))


def _play_games(
    rules: Rules, pair: dict[str, Player], openings: Openings, sides: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first player's scores and the move counts [G]. `sides` [G] has the side of the pair's first member."""
    boards, move_counts, players = (part.copy() for part in openings)
    returns, is_active = np.zeros(len(boards)), move_counts < rules.game.max_moves
    while is_active.any():
        for index, (name, choose_moves) in enumerate(pair.items()):
            if not (rows := is_active & (players ^ sides == index)).any():
                continue
            actions = choose_moves(boards[rows])
            if actions.dtype.kind not in "iu" or actions.shape != (rows.sum(),):
                raise TypeError(f"Player {name!r} must return one integer move for a board, not {actions[0]!r:.60}")
            try:
                rules.require_legal(boards[rows], actions)
            except ValueError as error:
                raise ValueError(f"Player {name!r} made an illegal move: {error}") from None
            boards[rows], reward, over, keeps_turn = rules.play(boards[rows], actions.astype(np.int64), rng)
            returns[rows] += reward * (1 - 2 * players[rows])
            players[rows] ^= ~keeps_turn
            move_counts += rows
            is_active[rows] = ~over & (move_counts[rows] < rules.game.max_moves)
    return (np.sign(returns) + 1) / 2, move_counts


def _create_player(name: str, player: Any, rules: Rules, rng: np.random.Generator) -> Player:
    if isinstance(player, str) and player == "random":
        return partial(rules.sample_legal_moves, rng=rng)
    if isinstance(player, str | os.PathLike):
        with closing(load(player, rules.game, replay=False)) as run:
            player = run.agent
    agent = player.agent if isinstance(player, Run) else player
    if not isinstance(agent, Agent):
        if not callable(agent):
            raise TypeError(
                f'Player {name!r} must be a run, an agent, a checkpoint, a function or "random", not {agent!r:.60}'
            )
        return lambda boards: np.array([agent(board) for board in boards])
    if (spaces := (agent.observation_space, agent.action_space)) != rules.game.spaces:
        raise ValueError(f"Player {name!r} has the spaces {spaces}, but {rules.game} has {rules.game.spaces}")
    if agent.stack > 1 or agent.memory_size:
        raise ValueError(
            f"Player {name!r} needs earlier boards (stack or memory_size), which a tournament does not keep"
        )

    def choose_moves(boards: np.ndarray) -> np.ndarray:
        # Each batch size is captured anew, so it is padded to a power of 2.
        padded = np.resize(boards, (1 << (len(boards) - 1).bit_length(), *boards.shape[1:]))
        return agent.greedy(padded, rules.legal(padded))[: len(boards)]

    return choose_moves
