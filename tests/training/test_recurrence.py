import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import workbench as wb
from tests.demos.files import SPACES, random_demos
from tests.toys import Copying, Counter, assert_runs_equal, create_small_run
from workbench.imitation.dataset import CloningDataset
from workbench.nets.recurrent import Sequences, cut_into_sequences

MAZE = "workbench/TMaze-v0"


@pytest.mark.parametrize("seed", range(20))
def test_sequences_equal_slices_of_each_episode(seed):
    rng = np.random.default_rng(seed)
    episode_of_row, length = rng.integers(5, size=40), int(rng.integers(1, 15))
    successor, expected = np.full(40, -1), []
    for episode in range(5):
        rows = np.flatnonzero(episode_of_row == episode)
        successor[rows[:-1]] = rows[1:]
        expected += [rows[at : at + length].tolist() for at in range(0, len(rows), length)]
    assert sorted(row[row >= 0].tolist() for row in cut_into_sequences(successor, length)) == sorted(expected)


def test_loss_is_independent_of_padding_and_sequence_boundaries():
    demos, losses = random_demos(*SPACES[0]), []
    for length in (1, 2, 50):
        policy = wb.Policy(*SPACES[0], memory_size=8, sequence_length=length, normalize=False, seed=0)
        losses.append(CloningDataset(policy, demos).loss())
    acted = [policy.act(obs, first=at == 0) for episode in demos for at, obs in enumerate(episode.obs)]
    assert losses == pytest.approx([np.square(acted - demos.actions).mean()] * 3, 1e-5)
    assert wb.BCModule(policy, demos, num_epoch=1).update()["bc_loss"] == pytest.approx(losses[0], 1e-5)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_ppo_trains_on_the_recurrent_state_from_collection(mode):
    makers = [lambda length=length: Copying(Counter(length, truncates=True)) for length in (5, 7)]
    env = makers[1] if mode is None else gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    run = create_small_run("ppo", env, memory_size=8, sequence_length=3, lr=0, normalize=False)
    run.train(100, progress=False)
    steps = run.buffer[:]
    assert ((steps.info.acting_memory == 0).all(1) == (steps.obs[:, 0] == 0)).all()
    assert len(run.history.updates) > 8 and run.history.updates.kl.abs().max() < 1e-6
    # A step's successor is valued with the memory that the step leaves behind, at a time limit too.
    ids = np.array(run.buffer.ids)
    rollout = run.agent.prepare(run.buffer.read(ids, gamma=1), np.full(len(ids), -1), 0).steps
    following = run.buffer.neighbours(ids, 1)
    known = following >= 0
    next_values = (rollout.returns - steps.reward)[known]
    assert next_values == pytest.approx(rollout.value[following[known] - ids[0]], abs=1e-5)


def test_recurrent_clone_solves_a_memory_task_that_a_feedforward_clone_fails():
    demos = wb.record(MAZE, wb.scripted_expert(MAZE), 40)
    plain, recurrent = (wb.clone(demos, memory_size=size, max_updates=200) for size in (0, 32))
    assert 0.35 < wb.evaluate(MAZE, plain, 200).success_rate < 0.65
    assert wb.evaluate(MAZE, recurrent.act, 100).success_rate == 1
    run = wb.experiment("ppo", MAZE, policy=recurrent)
    assert run.evaluate(50).success_rate == 1
    episode = run.watch()
    assert episode.readings[0].values.argmax(1).tolist() == episode.actions and episode.rewards.sum() == 1


def test_recurrent_ppo_learns_a_memory_task():
    run = wb.experiment("ppo", MAZE, memory_size=32)
    while run.evaluate(100).success_rate < 0.95:
        assert run.steps < 20_000
        run.train(1024, progress=False)


def test_custom_network_and_loss_can_be_recurrent():
    class Network(torch.nn.Module):
        def __init__(self, memory_size):
            super().__init__()
            self.encoder = wb.RecurrentEncoder(spaces.Box(-1, 1, (3,)), memory_size=memory_size)
            self.head = torch.nn.Linear(self.encoder.size, 3)

        def forward(self, obs):
            outputs = self.head(self.encoder(obs))
            return outputs[:, :2], outputs[:, 2]

    sizes, network = [], Network(8)
    before = network.encoder.lstm.weight_hh_l0.clone()

    def loss(agent, batch):
        sizes.append(len(batch))
        return wb.ppo_loss(agent, batch)

    create_small_run("ppo", MAZE, network=network, loss=loss, memory_size=8, epochs=1).train(32, progress=False)
    assert sum(sizes) == 32 and not torch.equal(before, network.encoder.lstm.weight_hh_l0)
    with pytest.raises(ValueError, match=r"memory_size=0.*\[8\]"):
        create_small_run("ppo", MAZE, network=Network(8))


@pytest.mark.parametrize("seed", range(10))
def test_batches_cover_each_step_and_cut_at_most_one_sequence_each(seed):
    rng = np.random.default_rng(seed)
    successor = np.append(np.where(rng.random(199) < 0.2, -1, np.arange(1, 200)), -1)
    sequences = Sequences(wb.Batch(), cut_into_sequences(successor, 7))
    for step_count, batch_count, is_static in [(200, 4, True), (210, 5, True), (200, 20, False)]:
        batches = list(sequences.iterate_batches(rng, step_count, batch_count, 7))
        parts = [row[row >= 0] for batch in batches for row in batch.rows if row[0] >= 0]
        assert sorted(np.concatenate(parts)[:200]) == list(range(200))
        assert all((successor[part[:-1]] == part[1:]).all() for part in parts)
        assert sum(part[0] not in sequences.rows[:, 0] for part in parts) <= is_static * (batch_count - 1)
        assert {batch.has_static_shape for batch in batches} == {is_static}
        assert not is_static or {(batch.rows >= 0).sum() for batch in batches} == {step_count // batch_count}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"loss": lambda agent, batch: wb.ppo_loss(agent, batch), "compile": True}])
def test_replayed_recurrent_ppo_matches_eager_torch(settings, monkeypatch):
    monkeypatch.setattr("workbench.execution.cpu.gemm.HAS_MATRIX_HARDWARE", False)
    sizes = {"memory_size": 16, "sequence_length": 4, "batch_size": 16, "epochs": 2}
    replayed, eager = (create_small_run("ppo", MAZE, **sizes, **settings) for _ in range(2))
    eager.agent.tape = False
    for run in (replayed, eager):
        run.train(96, progress=False)
    table = replayed.describe_executors()
    assert set(zip(table.executor, table.reason, table.fallback_operators, strict=True)) == {("cpu_replay", "", "")}
    np.testing.assert_allclose(*(run.buffer[:].info.acting_memory for run in (replayed, eager)), atol=1e-4)
    np.testing.assert_allclose(*(run.history.updates[["loss", "grad_norm"]] for run in (replayed, eager)), atol=1e-3)


def test_recurrent_ppo_resumes_exactly_with_bf16(tmp_path):
    settings = {"memory_size": 16, "sequence_length": 4, "batch_size": 16, "bf16": True}
    whole, part = (create_small_run("ppo", MAZE, **settings) for _ in range(2))
    whole.train(64, progress=False)
    part.train(32, progress=False)
    part.save(tmp_path)
    resumed = wb.load(tmp_path)
    resumed.train(32, progress=False)
    assert_runs_equal(whole, resumed)
