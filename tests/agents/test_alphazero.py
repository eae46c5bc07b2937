import numpy as np
import pytest
import torch

import workbench as wb
from tests.boards import Nim, lost_lines
from tests.toys import flatten_weights


def test_tic_tac_toe_never_loses_against_any_move_sequence():
    run = wb.experiment("alphazero", "tic-tac-toe")
    assert lost_lines(run.agent.greedy) > 10
    run.train(40_000, progress=False)
    assert lost_lines(run.agent.greedy) == 0
    assert run.evaluate(40).returns.min() >= 0 and run.history.evaluations["return"].iloc[-1] > 0.7
    assert set(run.history.episodes["return"]) == {-1, 0, 1}


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_network_learns_a_custom_game_without_search(rule):
    run = wb.experiment("alphazero", Nim(7), rule=rule, hidden=(64, 64), simulations=16)
    run.train(15_000, progress=False)
    stones = np.arange(1, 8)[:, None]
    assert np.sign(run.agent.value(stones)).tolist() == [1, 1, 1, -1, 1, 1, 1]
    assert [run.act([count]) + 1 for count in (1, 2, 3, 5, 6, 7)] == [1, 2, 3, 1, 2, 3]


def test_loss_matches_the_paper():
    agent = wb.AlphaZero(Nim())
    batch = wb.Batch(obs=torch.ones(2, 1), value=torch.tensor([1.0, -3]), policy=torch.eye(3)[:2], weight=torch.ones(2))
    assert wb.alphazero_loss(agent, batch)[0].item() == pytest.approx((1 + 9) / 2 + np.log(3))


def test_symmetries_transform_boards_moves_and_policies_consistently():
    game = wb.TicTacToe()
    agent, buffer, board = wb.MuZero(*game.spaces, game=game, unroll=1), wb.ReplayBuffer(9, seed=0), game.start()
    board[0, 0] = -1
    after = game.play(board[None], [1])[0][0]
    buffer.add(board, 1, 0.0, after, False, info={"search_policy": np.eye(9)[1]})
    batch = wb.SequenceLearner(agent, buffer, 200)._sample(agent.discount)
    assert len(np.unique(batch.next_obs[:, 0], axis=0)) == 8
    assert np.array_equal(game.play(batch.obs[:, 0], batch.action[:, 0])[0], batch.next_obs[:, 0])
    assert np.array_equal(batch.n_step.next_obs, batch.next_obs)
    assert np.array_equal(batch.info.search_policy[:, 0].argmax(1), batch.action[:, 0])


def test_manually_assembled_self_play_can_pause_at_any_step():
    def make():
        game, buffer = wb.ConnectFour(), wb.ReplayBuffer(1000, n_envs=8, seed=0)
        agent = wb.AlphaZero(game, hidden=(16,), simulations=4, seed=0)
        return wb.Run(
            agent, [wb.Collector(wb.SelfPlay(game, 3), agent, buffer, seed=0), wb.SequenceLearner(agent, buffer, 16)]
        )

    uninterrupted, parts = make(), make()
    uninterrupted.train(400, progress=False)
    parts.train(100, progress=False)
    parts.evaluate(2), parts.watch()
    parts.train(300, progress=False)
    assert torch.equal(flatten_weights(uninterrupted), flatten_weights(parts))
    steps = uninterrupted.buffer[:]
    assert np.array_equal(wb.ConnectFour().play(steps.obs, steps.action)[0], steps.next_obs)
    assert steps.info.search_policy.sum(1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "game", ["Connect Four", "connect4", "workbench/ConnectFour-v0", wb.ConnectFour, wb.ConnectFour()]
)
def test_game_argument_accepts_each_form(game):
    assert wb.experiment("alphazero", game).name == "AlphaZero on ConnectFour"


def test_large_board_gets_a_convolutional_network():
    encoder = wb.AlphaZero(wb.ConnectFour()).network.encoder
    boards = torch.randint(-1, 2, (5, 6, 7), generator=torch.Generator().manual_seed(0)).float()
    planes, (weight, bias) = torch.stack((boards, -boards), 1).relu(), encoder.filters.parameters()
    expected = torch.conv2d(planes, weight.T.reshape(-1, 2, 4, 4), bias).relu().permute(0, 2, 3, 1)
    torch.testing.assert_close(encoder(boards), torch.cat((planes.flatten(1), expected.flatten(1)), 1))


def test_nonterminating_puzzle_is_truncated():
    class Treadmill(Nim):
        players, max_moves = 1, 6

        def play(self, boards, actions):
            actions += 1
            return boards, actions == 2, actions < 0

    run = wb.experiment("alphazero", Treadmill, n_envs=4, simulations=4)
    run.train(48, progress=False)
    assert run.history.episodes.length.tolist() == [6] * 8 and run.buffer[:].truncated.sum() == 8
    assert run.evaluate(2).returns.tolist() == [6, 6]


def test_puzzle_agent_does_not_delay_the_solution():
    class LightsOut(wb.Game):
        players, actions, max_moves = 1, 9, 12
        positions = np.argwhere(np.ones((3, 3)))
        flips = (abs(positions[:, None] - positions).sum(2) <= 1).astype(int)

        def start(self):
            return self.flips[[0, 4, 5]].sum(0) % 2

        def legal(self, boards):
            return np.ones(boards.shape, bool)

        def play(self, boards, actions):
            boards ^= self.flips[actions]
            return boards, ~boards.any(1), ~boards.any(1)

    run = wb.experiment("alphazero", LightsOut)
    run.train(10_000, progress=False)
    assert (run.evaluate(1).mean, run.evaluate(1).lengths[0]) == (1, 3)


def test_player_count_mismatch_between_agent_and_env_raises():
    game = wb.TicTacToe()
    for env, agent in ((wb.SelfPlay(game), wb.MuZero(*game.spaces)), (wb.GameEnv(game), wb.AlphaZero(game))):
        with pytest.raises(ValueError, match="take turns in this env"):
            wb.Collector(env, agent, wb.ReplayBuffer(10))
