"""A game as a user would write it, and judges of play, for the tests and the benchmarks."""

from functools import cache

import numpy as np

import workbench as wb

TIC_TAC_TOE = wb.TicTacToe()


class Nim(wb.Game):
    """Take 1, 2 or 3 stones, and win by taking the last. The winning move leaves a multiple of 4."""

    actions = 3

    def __init__(self, stones=10):
        self.stones = stones

    def start(self):
        return np.array([self.stones])

    def legal(self, boards):
        return boards > np.arange(3)

    def play(self, boards, actions):
        boards[:, 0] -= actions + 1
        return boards, boards[:, 0] == 0, boards[:, 0] == 0


def lost_lines(choose):
    """How many positions the opponent can win from, over every line of play with `choose(boards)` on either side."""
    game, lost = TIC_TAC_TOE, 0
    for agents_turn in (True, False):
        boards = game.start()[None]
        while len(boards):
            rows, moves = (np.arange(len(boards)), choose(boards)) if agents_turn else np.nonzero(game.legal(boards))
            boards, reward, over = game.play(boards[rows], moves)
            lost += 0 if agents_turn else int(reward.sum())
            boards, agents_turn = np.unique(boards[~over], axis=0), not agents_turn
    return lost


@cache
def move_values(cells):
    """By minimax, of each legal move on a board given as a tuple."""
    board = np.array(cells, np.int8).reshape(1, 3, 3)
    moves = np.flatnonzero(TIC_TAC_TOE.legal(board))
    after, reward, over = TIC_TAC_TOE.play(board.repeat(len(moves), 0), moves)
    return {
        move: reward[at] if over[at] else -max(move_values(tuple(after[at].flat)).values())
        for at, move in enumerate(moves)
    }


def perfect_player(rng):
    """Draws among the best moves."""

    def choose(boards, histories):
        values = [move_values(tuple(board.flat)) for board in boards]
        return [rng.choice([move for move in one if one[move] == max(one.values())]) for one in values]

    return choose


def match(game, choose, opponent, games=100):
    """The wins, draws and losses of `choose(boards)` against `opponent(boards, histories)`, half on each side."""
    results = []
    for agents_turn in (True, False):
        boards, histories = game.start()[None].repeat(games // 2, 0), np.zeros((games // 2, 0), int)
        while len(boards):
            moves = np.array(choose(boards) if agents_turn else opponent(boards, histories))
            boards, reward, over = game.play(boards, moves)
            results += list(reward[over] * (1 if agents_turn else -1))
            boards, histories, agents_turn = boards[~over], np.column_stack((histories, moves))[~over], not agents_turn
    return [results.count(result) for result in (1, 0, -1)]


class Pig(wb.Game):
    """Roll a die to add to the turn's points, or bank them. A 1 loses them and the turn. `goal` points win.

    A board is the mover's bank, the opponent's, the turn's points, and whether the die is in the air.
    """

    actions, outcomes, max_return = 2, 3, 1

    def __init__(self, goal=6):
        self.goal = goal

    def start(self):
        return np.zeros(4, np.int8)

    def legal(self, boards):
        return np.column_stack((np.ones(len(boards), bool), boards[:, 2] > 0))

    def play(self, boards, actions):
        rolls = actions == 0
        boards[rolls, 3] = 1
        boards[~rolls, 0] += boards[~rolls, 2]
        return self.pass_turn(boards, ~rolls), np.zeros(len(boards)), np.zeros(len(boards), bool), rolls

    def get_chance_probabilities(self, boards):
        return boards[:, 3:] * np.array([0.4, 0.35, 0.25])

    def apply_chance(self, boards, outcomes):
        boards[:, 2] += outcomes + 1
        boards[:, 3] = 0
        wins = (outcomes > 0) & (boards[:, 0] + boards[:, 2] >= self.goal)
        return self.pass_turn(boards, outcomes == 0), wins, wins, outcomes > 0

    def pass_turn(self, boards, rows):
        boards[rows] = boards[rows][:, [1, 0, 2, 3]] * [1, 1, 0, 0]
        return boards


class Reroll(wb.Game):
    """Keep a die's face as the reward, or roll again, `rolls` times at most. A board is the face and the rolls left."""

    actions, outcomes, players = 2, 6, 1

    def __init__(self, rolls=3):
        self.rolls = rolls

    def start(self):
        return np.array([0, self.rolls], np.int8)

    def legal(self, boards):
        return np.column_stack((boards[:, 0] > 0, boards[:, 1] > 0))

    def play(self, boards, actions):
        keeps = actions == 0
        reward, boards[~keeps, 0] = boards[:, 0] * keeps, 0
        return boards, reward, keeps

    def get_chance_probabilities(self, boards):
        return (boards[:, :1] == 0) * np.full(6, 1 / 6)

    def apply_chance(self, boards, outcomes):
        boards[:, 0], boards[:, 1] = outcomes + 1, boards[:, 1] - 1
        is_last = boards[:, 1] == 0
        return boards, boards[:, 0] * is_last, is_last


def solve_game(game, gamma=1.0, choose_moves=None):
    """By value iteration: the boards [S, ...] on which a player is to move, and the values [S, A] of their moves.

    With `choose_moves(boards)`, they are the values under that policy instead of the optimal one.
    """
    boards, indices, edges, is_chance = [game.start()], {game.start().tobytes(): 0}, [], []
    for index, board in enumerate(boards):
        probabilities = game.get_chance_probabilities(board[None])[0]
        is_chance.append(probabilities.any())
        for edge in np.flatnonzero(probabilities if is_chance[-1] else game.legal(board[None])[0]):
            method = game.apply_chance if is_chance[-1] else game.play
            (next_board,), (reward,), (over,), *flags = method(board[None].copy(), np.array([edge]))
            keeps_turn = flags[0][0] if flags else is_chance[-1] or game.players == 1
            if not over and indices.setdefault(next_board.tobytes(), len(boards)) == len(boards):
                boards.append(next_board)
            sign, target = (0, 0) if over else (1 if keeps_turn else -1, indices[next_board.tobytes()])
            edges.append((index, edge, target, reward, sign, probabilities[edge] if is_chance[-1] else 0))
    source, edge, target, reward, sign, probability = map(np.array, zip(*edges, strict=True))
    boards, is_chance, values = np.array(boards), np.array(is_chance), np.zeros(len(boards))
    moves = None if choose_moves is None else choose_moves(boards[~is_chance])
    q = np.full((len(boards), max(game.actions, game.outcomes)), np.nan)
    for _ in range(300):
        q[source, edge] = reward + sign * np.where(is_chance[target], 1, gamma) * values[target]
        values, move_values = np.bincount(source, probability * q[source, edge]), q[~is_chance]
        values[~is_chance] = np.nanmax(move_values, 1) if moves is None else move_values[range(len(moves)), moves]
    return boards[~is_chance], q[~is_chance, : game.actions]
