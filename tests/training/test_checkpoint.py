"""Train, save, load, train equals an unbroken run, for every kind of run."""

import subprocess
import sys
import warnings
from collections import Counter as Tally
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from tests.toys import Counter, Masked, assert_runs_equal, compute_sparse_reward, create_small_run, flatten_weights
from workbench.checkpoint import file as checkpoint
from workbench.envs import pages

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:tests", "error:.*(checkpoint|brought back|go on diff|may differ)"
)
ROOT = Path(__file__).parents[2]
FIRST, SECOND = 151, 140


class Nim(wb.Game):
    actions = 3

    def start(self):
        return np.array([11], np.int8)

    def legal(self, boards):
        return boards >= np.arange(1, 4)

    def play(self, boards, actions):
        left = boards - 1 - actions[:, None]
        return left, left[:, 0] == 0, left[:, 0] == 0


def create_vector_factory(mode):
    return lambda: gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode})


def make_normalised_env():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))


def record_demos(env):
    space = gym.make(env).action_space
    space.seed(0)
    return wb.record(env, lambda obs: space.sample(), episodes=2, seed=0)


def clone_policy(env, **options):
    return wb.clone(record_demos(env), hidden=(8,), max_updates=5, **options)


def create_planner_run(algorithm, env="CartPole-v1", **settings):
    return create_small_run(algorithm, env, **{"simulations": 4, "n_envs": 4, "eval_every": None, **settings})


MODES = gym.vector.AutoresetMode
RUNS = {
    "dqn": lambda: create_small_run("dqn", prioritized=True, stack=3, n_step=3, n_envs=2, capacity=100, eval_every=100),
    "sac": lambda: create_small_run("sac", normalize=True, lr=wb.Linear(1e-2, 1e-4, 300)),
    "td3": lambda: create_small_run("td3", n_envs=3),
    "ppo": lambda: create_small_run("ppo", "Pendulum-v1", stack=2),
    "recurrent": lambda: create_small_run("ppo", "workbench/TMaze-v0", memory_size=8, sequence_length=4),
    "hindsight": lambda: create_small_run("sac", "workbench/Maze-v0", hindsight="final", prioritized=True),
    "pixels": lambda: create_small_run("dqn", "workbench/Catch-v0", stack=2, steps_per_collect=16),
    "masks": lambda: create_small_run("ppo", Masked),
    "opponent": lambda: create_small_run("dqn", "tic-tac-toe"),
    "wrappers": lambda: create_small_run("ppo", make_normalised_env),
    "next step": lambda: create_small_run("ppo", create_vector_factory(MODES.NEXT_STEP), n_envs=3),
    "same step": lambda: create_small_run("dqn", create_vector_factory(MODES.SAME_STEP), n_envs=3),
    "no autoreset": lambda: create_small_run("dqn", create_vector_factory(MODES.DISABLED), n_envs=3),
    "demos": lambda: create_small_run(
        "ppo", demos=record_demos("CartPole-v1"), memory_size=4, sequence_length=4, bc_steps=1000
    ),
    "clone": lambda: create_small_run("sac", policy=clone_policy("Pendulum-v1"), critic_head_start=80),
    "clone and demos": lambda: create_small_run(
        "ppo", policy=clone_policy("CartPole-v1"), demos=record_demos("CartPole-v1")
    ),
    "alphazero": lambda: create_planner_run(
        "alphazero", "tic-tac-toe", rule=wb.PUCT(c1=2, noise_fraction=0.5), reanalyse=3
    ),
    "own game": lambda: create_planner_run("alphazero", Nim, opening_moves=2, rule=wb.Gumbel(2)),
    "muzero": lambda: create_planner_run("muzero", reanalyse=3, prioritized=True),
    "efficientzero": lambda: create_planner_run("efficientzero", wb.InARow(3, 4, 3)),
    "sampled": lambda: create_planner_run("sampled-efficientzero", "Pendulum-v1"),
    "gumbel": lambda: create_planner_run("gumbel-muzero", stack=2),
}
ENVS = {
    "masks": Masked,
    "wrappers": make_normalised_env,
    "own game": Nim,
    "next step": create_vector_factory(MODES.NEXT_STEP),
}
ENVS |= {"same step": create_vector_factory(MODES.SAME_STEP), "no autoreset": create_vector_factory(MODES.DISABLED)}


def resume_runs(directory):
    for name in RUNS:
        run = wb.load(Path(directory, name), ENVS.get(name))
        run.train(SECOND, progress=False)
        run.save(Path(directory, name))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    for name, make in RUNS.items():
        run = make()
        run.train(FIRST, progress=False)
        run.save(directory / name)
    script = "import sys; from tests.training.test_checkpoint import resume_runs; resume_runs(sys.argv[1])"
    subprocess.run([sys.executable, "-W", "error::UserWarning:tests", "-c", script, directory], cwd=ROOT, check=True)
    return directory


@pytest.mark.parametrize("name", RUNS)
def test_run_resumed_in_a_new_process_matches_an_uninterrupted_run(resumed, name):
    uninterrupted, loaded = RUNS[name](), wb.load(resumed / name, ENVS.get(name))
    uninterrupted.train(FIRST + SECOND, progress=False)
    assert len(uninterrupted.history.updates) > 10
    assert_runs_equal(uninterrupted, loaded)
    assert uninterrupted.history.evaluations.equals(loaded.history.evaluations)
    assert uninterrupted.history.logs.equals(loaded.history.logs)
    assert dict(uninterrupted.settings) == dict(loaded.settings)


def assert_runs_continue_equally(run, other, steps=100):
    for current_run in (run, other):
        current_run.train(steps, progress=False)
    assert_runs_equal(run, other)


def train_run(run, steps=FIRST):
    run.train(steps, progress=False)
    return run


@pytest.mark.parametrize("name", ["ppo", "demos", "muzero"])
def test_saving_at_any_pause_does_not_affect_training(tmp_path, name):
    run, uninterrupted = train_run(RUNS[name](), 60), train_run(RUNS[name](), 200)
    for pause in range(40):
        run.advance(200, lambda: False)
        if pause % 3 == 0:
            run.save(tmp_path)
            run = wb.load(tmp_path)
    run.advance(200, lambda: True)
    assert_runs_equal(run, uninterrupted)


def test_schedules_and_setting_changes_resume(tmp_path):
    run = train_run(create_small_run("dqn", epsilon=wb.Linear(1, 0, 1000)), 500)
    run.set(lr=0.01, gamma=0.5)
    run.agent.double = False
    run.save(tmp_path)
    loaded = wb.load(tmp_path)
    assert (loaded.agent.epsilon(loaded.steps), len(loaded.buffer), loaded.settings.gamma) == (0.5, 500, 0.5)
    assert loaded.history.changes.setting.tolist() == ["lr", "gamma"]
    assert_runs_continue_equally(run, loaded, 500)


def test_normaliser_is_restored(tmp_path):
    run, cpu = create_small_run("dqn", Counter, normalize=True), torch.device("cpu")
    run.agent.inputs.update_statistics(np.array([[8.0], [12.0]]), cpu)
    run.save(tmp_path)
    loaded = wb.load(tmp_path, Counter)
    loaded.evaluate(2)
    assert loaded.agent.inputs(np.array([[12.0]]), cpu).item() == 1.0


def test_loading_leaves_global_generators_unchanged(tmp_path):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    train_run(create_small_run("sac")).save(tmp_path)
    wb.load(tmp_path)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


def test_run_restores_its_own_checkpoint(tmp_path):
    run = train_run(create_small_run("sac"))
    run.save(tmp_path)
    train_run(run).set(tau=0.5)
    run.restore(tmp_path)
    assert_runs_continue_equally(run, train_run(create_small_run("sac")))


def test_library_version_mismatch_warns(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gym, "__version__", "0.1")
        create_small_run("dqn").save(tmp_path)
    with pytest.warns(UserWarning, match="saved with gymnasium 0.1"):
        wb.load(tmp_path)


# Envs


class Curriculum(Counter):
    """Hides in its rewards a generator of its own and a count of episodes."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng, self.episodes = np.random.default_rng(seed), 0
        self.episodes += 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.episodes + self.rng.random(), *rest


def test_env_with_state_across_episodes_resumes_exactly(tmp_path):
    run = train_run(create_small_run("dqn", Curriculum, n_envs=2), 701)
    run.save(tmp_path)
    assert_runs_continue_equally(run, wb.load(tmp_path, Curriculum))


@pytest.mark.parametrize("env", ["CartPole-v1", "workbench/Maze-v0", "workbench/BitFlip-v0", "Taxi", "FetchReach-v4"])
def test_envs_without_state_across_episodes_replay_only_open_episodes(tmp_path, monkeypatch, env):
    monkeypatch.setattr(pages, "MAX_ACTION_BYTES", 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(latest versioned|WARN)")
        run = train_run(create_small_run("ppo", env, steps_per_collect=256, batch_size=256), 1111)
        run.save(tmp_path)
        assert run.stages[0]._action_log._pages.read()[0] is None
        assert_runs_continue_equally(run, wb.load(tmp_path), 500)


def test_envs_in_other_processes_are_replayed(tmp_path):
    def make():
        return gym.make_vec("CartPole-v1", 2, "async")

    run = train_run(create_small_run("ppo", make))
    run.save(tmp_path)
    loaded = wb.load(tmp_path, make)
    assert_runs_continue_equally(run, loaded)
    run.close(), loaded.close()


class Drifting(gym.Env):
    """Each episode of 5 steps starts 1,000 above the last one of any such env."""

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 1e9, (1,))))
    action_space = spaces.Discrete(2)
    starts = iter(range(0, 10**9, 1000))
    compute_reward = staticmethod(compute_sparse_reward)

    def reset(self, *, seed=None, options=None):
        self.place = next(self.starts) - 1
        return self.step(0)[0], {}

    def step(self, action):
        self.place += 1
        obs = {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([0])}
        return obs, -1.0, False, self.place % 1000 == 5, {}


def test_unrestorable_episode_is_truncated_and_no_goal_crosses_the_boundary(tmp_path):
    train_run(create_small_run("dqn", Drifting, hindsight=True), 3).save(tmp_path)
    with pytest.warns(UserWarning, match="other observations.*closed as truncated"):
        run = wb.load(tmp_path, Drifting)
    assert run.buffer[-1].truncated
    episodes = train_run(run, 5).buffer.episodes()
    assert (episodes.length.tolist(), episodes.truncated.tolist()) == ([3, 5], [True, True])
    batch = run.buffer.sample(500, hindsight=wb.Hindsight(compute_sparse_reward, k=float("inf")))
    assert set((batch.obs.desired_goal - batch.obs.achieved_goal).ravel()) == {1, 2, 3, 4, 5}


def test_hindsight_waits_after_a_resume_with_an_empty_buffer(tmp_path):
    settings = {"hindsight": True, "n_envs": 16, "warmup_steps": 100}
    create_small_run("sac", "workbench/Maze-v0", **settings).save(tmp_path)
    assert_runs_continue_equally(wb.load(tmp_path), create_small_run("sac", "workbench/Maze-v0", **settings), 200)


def test_hidden_state_mismatch_is_reported(tmp_path):
    def make():
        return Counter(hook=lambda env: setattr(env, "mood", np.random.default_rng().random()))

    train_run(create_small_run("dqn", make), 50).save(tmp_path)
    with pytest.warns(UserWarning, match="did not bring back Counter.mood"):
        wb.load(tmp_path, make)


def test_without_replay_the_env_is_not_stepped_and_keeps_its_statistics(tmp_path):
    env, run = (
        gym.wrappers.NormalizeObservation(Counter()),
        train_run(create_small_run("dqn", gym.wrappers.NormalizeObservation(Counter())), 50),
    )
    run.save(tmp_path)
    loaded = wb.load(tmp_path, env, replay=False)
    assert (env.unwrapped.total_steps, env.obs_rms.mean) == (0, run.source.first.obs_rms.mean)
    assert train_run(loaded, 3).buffer.episodes().length[-2:].tolist() == [2, 3]


# Code of one's own


class Noisy(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 2))

    def forward(self, obs):
        return self.layers(obs)


def my_loss(agent, batch):
    loss, metrics = wb.dqn_loss(agent, batch)
    return loss * (1 + torch.rand(())), metrics


class Curious:
    """A stage with its own network, optimiser, counts and generator."""

    def __init__(self):
        self.model, self.visits, self.rng = nn.Linear(4, 1), Tally(), np.random.default_rng()
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def __call__(self, ctx):
        if ctx.train_data is not None:
            error = self.model(torch.as_tensor(ctx.train_data["obs"])).square().mean()
            self.optimizer.zero_grad(), error.backward(), self.optimizer.step()
            self.visits[int(self.rng.integers(3))] += 1
            ctx.log(error=error.item(), visits=self.visits[0])


def assemble_run(*more, buffer=None, **parts):
    env, buffer = gym.make("CartPole-v1"), wb.PrioritizedReplayBuffer(500) if buffer is None else buffer
    agent = wb.DQN(env.observation_space, env.action_space, **{"network": Noisy(), "loss": my_loss, **parts})
    return wb.Run(agent, [wb.Collector(env, agent, buffer), wb.OffPolicyLearner(agent, buffer, 16), *more, Curious()])


def test_manually_assembled_unseeded_run_resumes_mid_iteration(tmp_path):
    run = train_run(assemble_run(wb.Checkpointer(tmp_path, every=100)), 180)
    rebuilt = assemble_run()
    rebuilt.restore(tmp_path)
    assert rebuilt.steps == 100
    assert_runs_equal(train_run(rebuilt, 80), run)
    assert rebuilt.history.logs.equals(run.history.logs)


def test_deque_buffer_is_restored(tmp_path):
    run, rebuilt = train_run(assemble_run(buffer=wb.DequeBuffer(50))), assemble_run(buffer=wb.DequeBuffer(50))
    run.save(tmp_path)
    rebuilt.restore(tmp_path)
    assert torch.equal(flatten_weights(train_run(run)), flatten_weights(train_run(rebuilt)))
    assert [record.id for record in rebuilt.buffer] == list(range(252, 302))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": wb.dqn_loss}, "agent.loss was my_loss, and here it is wb.dqn_loss"),
        ({"network": None}, "agent.network was Noisy, and here it is wb.Dueling"),
        ({"network": Noisy(9)}, r"layers.0.weight was .*\[8, 4\], and here it is .*\[9, 4\]"),
        ({"buffer": wb.ReplayBuffer(500)}, r"stages\[0\].buffer was wb.PrioritizedReplayBuffer"),
    ],
)
def test_restore_into_a_mismatched_run_raises_and_leaves_it_unchanged(tmp_path, changes, message):
    train_run(assemble_run(), 30).save(tmp_path)
    other = assemble_run(**changes)
    before = flatten_weights(other)
    with pytest.raises(ValueError, match=message):
        other.restore(tmp_path)
    assert (other.steps, len(other.buffer), torch.equal(before, flatten_weights(other))) == (0, 0, True)
    with pytest.raises(ValueError, match=r"assembled manually.*run.restore"):
        wb.load(tmp_path)


def test_load_never_substitutes_a_default_for_custom_code(tmp_path):
    run = train_run(create_small_run("dqn", network=Noisy(), loss=my_loss))
    run.save(tmp_path)
    with pytest.raises(ValueError, match=r"network=\.\.\., loss=\.\.\."):
        wb.load(tmp_path)
    assert_runs_continue_equally(run, wb.load(tmp_path, network=Noisy(), loss=my_loss))

    run = create_small_run("dqn")
    run.agent.loss = my_loss
    run.save(tmp_path, overwrite=True)
    with pytest.raises(ValueError, match=r"agent.loss was my_loss"):
        wb.load(tmp_path)
    run.stages.append(lambda ctx: None)
    run.save(tmp_path)
    with pytest.raises(ValueError, match=r"not trained or saved without stages\[2\] \(<lambda>\)"):
        wb.load(tmp_path, loss=my_loss).train(1, progress=False)
    with pytest.raises(TypeError, match=r"run.set"):
        wb.load(tmp_path, lr=0.1)


def test_load_requires_the_custom_hindsight_object(tmp_path):
    env = gym.make("workbench/BitFlip-v0").unwrapped
    callbacks = env.compute_reward, getattr(env, "compute_terminated", None)
    run = train_run(create_small_run("dqn", "workbench/BitFlip-v0", hindsight=wb.Hindsight(*callbacks, k=1)))
    run.save(tmp_path)
    with pytest.raises(ValueError, match="hindsight="):
        wb.load(tmp_path)
    assert_runs_continue_equally(run, wb.load(tmp_path, hindsight=wb.Hindsight(*callbacks)))


def test_unserialisable_state_is_reported_on_save_and_load(tmp_path):
    def make():
        run = create_small_run("dqn", lambda: Counter(hook=lambda env: env.info.update(thing=sys.stdout)))
        run.stages[1].file = sys.stdout
        return run

    with pytest.warns(UserWarning, match=r"omits info\['thing'\].*stages\[1\].file"):
        train_run(make()).save(tmp_path)
    with pytest.warns(UserWarning) as caught:
        (run := make()).restore(tmp_path)
    assert any("does not hold info['thing']" in str(warning.message) for warning in caught)
    assert run.buffer[-1].info == {"count": 1}


# The Checkpointer


def test_loaded_run_checkpoints_to_its_source_directory(tmp_path):
    run = create_small_run("ppo")
    run.stages.append(wb.Checkpointer(tmp_path / "a", every=50))
    train_run(run, 140)
    loaded = wb.load((tmp_path / "a").rename(tmp_path / "b"))
    assert loaded.steps == 128
    assert_runs_equal(train_run(loaded, 112), train_run(create_small_run("ppo"), 240))
    assert (wb.load(tmp_path / "b").steps, (tmp_path / "a").exists()) == (224, False)


def test_checkpointer_does_not_replace_another_run(tmp_path):
    train_run(create_small_run("dqn"), 30).save(tmp_path)
    run = create_small_run("dqn")
    run.stages.append(wb.Checkpointer(tmp_path, every=20))
    with pytest.raises(FileExistsError, match="another run"):
        train_run(run)
    assert (run.steps, wb.load(tmp_path).steps) == (2, 30)
    run.stages[-1].overwrite = True
    train_run(run, 20)
    assert checkpoint.Checkpoint(tmp_path).every == wb.load(tmp_path).steps == 20
