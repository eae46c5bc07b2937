"""A board on which to play against an agent."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from workbench.core.checks import Count, validate_value
from workbench.envs.board_pictures import convert_to_json
from workbench.plots.plans import position
from workbench.plots.style import Figure
from workbench.search import SearchResult
from workbench.training.run import Run
from workbench.widgets.panel import Panel, bundle_scripts, to_json_number


class _Position(NamedTuple):
    board: np.ndarray
    """From the perspective of the player to move."""
    player: int = 0
    score: float = 0.0
    """The user's rewards minus the agent's."""
    over: bool = False
    move_count: int = 0
    cell: int | None = None
    """The cell of the previous move."""
    search: SearchResult | None = None
    """The agent's search, if it made the previous move."""


class GameBoard(Panel):
    """Click to move, and the agent replies. Its visits are shown on the board, and `result` is its latest search.

    Args:
        agent: a run, or an agent that was given a game.
        first: whether you move first.
    """

    _esm = bundle_scripts("board", "game_board")
    actions = ("play", "click_move", "restart", "undo", "think")

    def __init__(self, agent: Any, first: bool = True, simulations: int | None = None) -> None:
        self.agent = agent.agent if isinstance(agent, Run) else agent
        self.rules: Any = getattr(self.agent, "rules", None)
        if self.rules is None or self.rules.game.players != 2:
            raise ValueError("GameBoard needs alphazero or muzero on a game for two players")
        self.game, self.simulations = self.rules.game, simulations or self.agent.simulations
        super().__init__(repr(self.game))
        self._rng = np.random.default_rng()
        self._positions, self._side = [self._create_start()], 0
        self._revision = 0
        self.restart(first)

    @property
    def board(self) -> np.ndarray | str:
        """The board from the first player's perspective, as `Game.describe_board` gives it."""
        current = self._positions[-1]
        return self.game.describe_board(current.board, current.player)

    @property
    def result(self) -> SearchResult | None:
        return self._positions[-1].search

    @property
    def outcome(self) -> str | None:
        current = self._positions[-1]
        return (
            None
            if not current.over
            else "You win"
            if current.score > 0
            else "The agent wins"
            if current.score
            else "A draw"
        )

    def play(self, action: int) -> None:
        """Play `action`, followed by the agent's reply."""
        if self._positions[-1].over:
            raise ValueError("The game is over")
        self._set_game([*self._positions, self._apply_move(self._positions[-1], action)], self._side)

    def click_move(self, move: int, revision: int) -> None:
        """`play(move)`, unless the board has changed since the `revision` of the state that was clicked."""
        if revision == self._revision:
            self._revision += 1
            try:
                self.play(move)
            finally:
                self.refresh()  # the page is locked until it sees another revision

    def restart(self, first: bool = True) -> None:
        self._set_game([self._create_start()], int(not first))

    def undo(self) -> None:
        """Undo the user's last move."""
        if turns := self._list_user_turns():
            self._set_game(self._positions[: turns[-1] + 1], self._side)

    def think(self, simulations: int) -> None:
        self.simulations = validate_value("simulations", simulations, Count)
        self.refresh()

    def figure(self) -> Figure:
        return position(self.board, self.result)

    def refresh(self) -> None:
        current, search = self._positions[-1], self.result
        ranked_moves = [] if search is None else _rank_moves(self._describe_moves(self._positions[-2]), search)
        self.state = {
            "title": repr(self.game),
            "board": convert_to_json(self.board),
            "side": self._side,
            "outcome": self.outcome,
            "revision": self._revision,
            "thinking": self._is_agent_to_move(),
            "action_count": self.game.actions,
            "moves": [] if current.over or self._is_agent_to_move() else self._describe_moves(current),
            "last": current.cell,
            "thought": ranked_moves,
            "simulations": self.simulations,
            "can_undo": bool(self._list_user_turns()),
        }

    def _create_start(self) -> _Position:
        return _Position(self.rules.start(1, self._rng)[0])

    def _is_agent_to_move(self) -> bool:
        return not self._positions[-1].over and self._positions[-1].player != self._side

    def _set_game(self, positions: list[_Position], side: int) -> None:
        """Publish `positions`, and then the agent's moves, if it is to move. A failed search changes nothing."""
        previous, self._positions, self._side = (self._positions, self._side), positions, side
        try:
            while self._is_agent_to_move():
                self.refresh()
                positions.append(self._play_agent_move(positions[-1]))
        except BaseException:
            self._positions, self._side = previous
            raise
        finally:
            self._revision += 1
            self.refresh()

    def _list_user_turns(self) -> list[int]:
        return [index for index, earlier in enumerate(self._positions[:-1]) if earlier.player == self._side]

    def _describe_moves(self, current: _Position) -> list[dict[str, Any]]:
        legal = np.flatnonzero(self.rules.legal(current.board[None])[0]).tolist()
        return [
            {
                "action": action,
                "cell": self._find_cell(current, action),
                "name": str(self.game.move_name(current.board, action)),
            }
            for action in legal
        ]

    def _find_cell(self, current: _Position, action: int) -> int | None:
        """Return `action`'s cell index on the displayed board, which may be permuted for the second player."""
        cell = self.game.cell(current.board, action)
        if cell is not None and current.player:
            marked = current.board.copy()
            marked.flat[cell] = not marked.flat[cell]
            cell = np.argmax(self.game.from_first_side(marked) != self.game.from_first_side(current.board))
        return None if cell is None else int(cell)

    def _play_agent_move(self, current: _Position) -> _Position:
        search = self.agent.search(current.board[None], simulations=self.simulations)
        return self._apply_move(current, int(search.action[0]))._replace(search=search)

    def _apply_move(self, current: _Position, action: int) -> _Position:
        boards, actions = current.board[None], np.array([action])
        self.rules.require_legal(boards, actions)
        (board,), (reward,), (over,), (keeps_turn,) = self.rules.play(boards, actions, self._rng)
        score = current.score + (reward if current.player == self._side else -reward)
        player, move_count = current.player ^ (not keeps_turn), current.move_count + 1
        is_over = bool(over) or move_count >= self.game.max_moves
        return _Position(board, player, score, is_over, move_count, self._find_cell(current, action))


def _rank_moves(moves: list[dict[str, Any]], search: SearchResult) -> list[dict[str, Any]]:
    """The legal `moves` with their visits and Q: in the search's ranking, and then the unvisited ones."""
    edges, unvisited = search.rank_actions(), {move["action"]: move for move in moves}
    actions = edges.action if search.sampled_actions is None else search.sampled_actions[0, edges.action]
    ranked = [
        unvisited.pop(action) | {"visits": int(edge.visits), "q": to_json_number(edge.q)}
        for action, edge in zip(actions.tolist(), edges, strict=True)
    ]
    return ranked + [move | {"visits": 0, "q": None} for move in unvisited.values()]
