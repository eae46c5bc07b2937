import copy
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.demos.files import REAL, SPACES, random_demos, requires_recordings
from tests.toys import assert_runs_equal, create_small_run, flatten_weights
from workbench.core.spaces import split_members
from workbench.demos.demonstrations import take_rows
from workbench.imitation.dataset import CloningDataset

LINE = spaces.Box(-1, 1, (1,))


def scripted(env, episodes=20, seed=0):
    return wb.record(env, wb.scripted_expert(env), episodes, seed)


def constant(action_space, actions, outputs, masks=None, **options):
    """A policy whose network always gives `outputs`, and one episode of these actions."""
    policy, steps = wb.Policy(LINE, action_space, hidden=(), **options), len(actions)
    with torch.no_grad():
        policy.network.heads[0].weight0.zero_()
        policy.network.heads[0].bias0.copy_(torch.tensor(outputs))
    observations = np.zeros((steps + 1, 1))
    return policy, wb.Demonstrations(LINE, action_space, observations, actions, np.zeros(steps), [steps], [1], masks)


def first_loss(policy, demos):
    return wb.BCModule(policy, demos, num_epoch=1).update()["bc_loss"]


@pytest.fixture(scope="module")
def pendulum():
    return wb.clone(scripted("Pendulum-v1"))


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_defaults_come_from_the_trainer(algorithm):
    demos = scripted("Pendulum-v1", 1)
    run = wb.experiment(algorithm, "Pendulum-v1", batch_size=32, demos=demos)
    for module in (run.stages[2], wb.BCModule(run.agent, demos)):
        assert (module.num_epoch, module.batch_size) == (3, 32)
    run.set(batch_size=48)
    assert module.batch_size == 48


def test_overrides_apply_and_a_batch_larger_than_the_dataset_trains():
    demos = scripted("Pendulum-v1", 1)
    policy = wb.Policy(demos.observation_space, demos.action_space, seed=0)
    module = wb.BCModule(policy, demos, num_epoch=100, batch_size=10_000)
    before = CloningDataset(policy, demos).loss()
    module.update()
    assert (module.num_epoch, module.batch_size, module.gradient_steps) == (100, 10_000, 100)
    assert CloningDataset(policy, demos).loss() < before / 5
    sampled = wb.BCModule(policy, demos, batch_size=10, samples_per_update=40)
    sampled.update()
    assert sampled.gradient_steps == 3 * 4


def test_adam_uses_the_constant_or_linear_learning_rate():
    policy, demos = constant(LINE, [[0.5]], [0.0], lr=0.01)
    steady, falling = (wb.BCModule(policy, demos, 0.5, steps, num_epoch=1) for steps in (0, 1000))
    for step, rate in [(0, 0.005), (250, 0.00375), (1000, 0), (5000, 0)]:
        policy.env_step = step
        assert (steady.current_lr, falling.current_lr) == pytest.approx((0.005, rate))
    assert falling.update() == {"bc_lr": 0}
    policy.env_step = 500
    falling.update()  # Adam's first step is as long as the rate
    assert policy.network.heads[0].bias0.item() == pytest.approx(0.0025)
    policy.env_step = 0
    alone = wb.BCModule(policy, demos, steps=4)
    assert [alone.update()["bc_lr"] for _ in range(5)] == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0])


def test_values_are_compared_on_the_envs_scale():
    wide = spaces.Box(0, 10, (1,))
    assert first_loss(*constant(wide, [[8.0]], [0.2], squash=False)) == pytest.approx((8 - 6) ** 2)
    assert first_loss(*constant(wide, [[8.0]], [0.2])) == pytest.approx((8 - 5 - 5 * np.tanh(0.2)) ** 2)
    assert first_loss(*constant(wide, [[10.0], [0.0]], [1.2], squash=False)) == pytest.approx((0 + 11**2) / 2)


def test_output_saturated_at_the_wrong_bound_recovers():
    policy, demos = constant(LINE, [[-0.5]], [12.0], lr=0.1)
    wb.BCModule(policy, demos, num_epoch=400).update()
    assert policy.act(np.zeros(1)) == pytest.approx([-0.5], abs=0.02)


def test_masked_actions_have_zero_probability():
    branches, logits = spaces.MultiDiscrete([3, 2]), [0.0, 0.0, 50.0, 0.0, np.log(3)]
    policy, demos = constant(branches, [[0, 1]], logits, masks=[[1, 1, 0, 1, 1]])
    assert wb.compare_actions(policy, demos).choices.tolist() == [[0, 1]]
    assert first_loss(policy, demos) == pytest.approx((np.log(2) + np.log(4 / 3)) / 2)
    with pytest.warns(UserWarning, match="1 actions .* forbidden by their own masks"):
        assert first_loss(*constant(branches, [[2, 1]], logits, masks=[[1, 1, 0, 1, 1]])) < 1


@pytest.mark.parametrize("options", [{}, {"stack": 3}, {"memory_size": 8, "sequence_length": 2}])
@pytest.mark.parametrize("both", SPACES)
def test_every_space_is_learnt_and_batched_predictions_match_sequential_ones(both, options):
    demos, policy = random_demos(*both), wb.Policy(*both, hidden=(32,), seed=0, **options)
    module = wb.BCModule(policy, demos, num_epoch=10)
    assert module.update()["bc_loss"] > module.update()["bc_loss"]
    run, predicted = wb.Run(policy, []), split_members(both[1], wb.compare_actions(policy, demos).actions)
    seen = split_members(both[0], take_rows(demos.observations, demos.observation_rows))
    for step, (obs, action) in enumerate(zip(seen, predicted, strict=True)):
        acted = run.act(obs, first=step in demos.starts)
        assert spaces.flatten(both[1], acted) == pytest.approx(spaces.flatten(both[1], action), abs=1e-4)


@pytest.mark.parametrize("kind", [wb.Policy, wb.PPO, wb.SAC, wb.TD3])
def test_replayed_cloning_matches_autograd_and_a_custom_loss_replaces_it(kind):
    both = SPACES[0] if kind in (wb.SAC, wb.TD3) else (SPACES[0][0], SPACES[4][1])
    demos, results = random_demos(*both), []
    for tape in (True, False):
        agent = kind(*both, hidden=(16,), seed=0)
        agent.tape = tape
        module = wb.BCModule(agent, demos, batch_size=4)
        results.append([module.update()["bc_loss"] for _ in range(5)])
        assert (agent.dispatcher.program_count > 0, agent.updates) == (tape, 0)
    assert results[0] == pytest.approx(results[1], 1e-4) and results[0][-1] < results[0][0]
    agent.bc_loss = lambda agent, batch: (0 * wb.bc_loss(agent, batch) + 7, {"mine": 2.0})
    assert (module.update()["bc_loss"], module.update()["mine"]) == (7, 2)


@requires_recordings
@pytest.mark.filterwarnings("ignore:.*held out")
@pytest.mark.parametrize("memory_size", [0, 16])
@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("name", ["test", "testdcvis", "testhybridvis"])
def test_cloning_trains_on_unity_test_files(name, squash, memory_size):
    demos = wb.load_demonstrations(REAL / f"current/{name}.demo")
    options = {"hidden": (32,), "lr": 3e-4, "squash": squash, "memory_size": memory_size, "sequence_length": 16}
    module = wb.BCModule(wb.Policy(demos.observation_space, demos.action_space, **options, seed=0), demos)
    reports = [module.update() for _ in range(3)]
    assert all(type(value) is float and np.isfinite(value) for report in reports for value in report.values())
    assert reports[-1]["bc_loss"] < reports[0]["bc_loss"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "workbench/Catch-v0"])
def test_clones_approach_the_expert_return(env, pendulum):
    policy = pendulum if env == "Pendulum-v1" else wb.clone(scripted(env, 60 if "Catch" in env else 20))
    actions = gym.make(env).action_space
    actions.seed(0)
    players = (lambda obs: actions.sample(), wb.scripted_expert(env), policy)
    worst, best, cloned = (wb.evaluate(env, player, 10).mean for player in players)
    assert (cloned - worst) / (best - worst) > 0.95


def test_cloning_stops_early_and_returns_its_best_weights():
    demos = random_demos(SPACES[0][0], spaces.Discrete(3), lengths=[10] * 10, endings=[1] * 10)  # noise
    policy = wb.clone(demos, seed=3, validation=0.3, patience=3)
    history = policy.history
    assert len(history) <= 5 and history.validation.iloc[-1] > history.validation.min()
    assert CloningDataset(policy, demos.split(0.3, 3)[1]).loss() == pytest.approx(history.validation.min())
    seen = demos.split(0.3, 3)[0].transitions().obs
    assert policy.inputs.normalisers[0].mean.numpy() == pytest.approx(seen.mean(0), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"memory_size": 4, "stack": 2}])
def test_policy_round_trip(tmp_path, options):
    demos = random_demos(*SPACES[3])
    policy = wb.clone(demos, max_updates=3, hidden=(8,), **options)
    policy.save(tmp_path / "a.policy")
    loaded = wb.Policy.load(tmp_path / "a.policy")
    assert np.array_equal(wb.compare_actions(loaded, demos).values, wb.compare_actions(policy, demos).values)
    assert loaded.history.equals(policy.history)
    with pytest.raises(wb.FileFormatError, match=r"a\.policy is not a saved set of demonstrations"):
        wb.load_demonstrations(tmp_path / "a.policy")


def test_version_1_policy_loads_and_acts():
    policy = wb.Policy.load(Path(__file__).with_name("version-1.policy"))
    assert wb.evaluate("workbench/TMaze-v0", policy, 20).success_rate == 1


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_run_is_initialised_from_the_clone_without_modifying_it(algorithm, pendulum, tmp_path):
    pendulum.save(tmp_path / "clone")
    before, obs = copy.deepcopy(pendulum.state_dict()), np.float32([0.98, 0.2, -0.5])
    for policy in (tmp_path / "clone", pendulum):
        run = create_small_run(
            algorithm, "Pendulum-v1", policy=policy, **{} if algorithm == "ppo" else {"critic_head_start": 20}
        )
        assert run.act(obs) == pytest.approx(pendulum.act(obs), abs=1e-5)
    run.train(30, progress=False)
    assert run.act(obs) == pytest.approx(pendulum.act(obs), abs=1e-5)
    run.train(100, progress=False)
    assert run.act(obs) != pytest.approx(pendulum.act(obs), abs=1e-5)
    assert all(torch.equal(before[name], tensor) for name, tensor in pendulum.state_dict().items())
    assert torch.equal(run.agent.inputs.normalisers[0].mean, pendulum.inputs.normalisers[0].mean)


def test_ppo_improves_on_the_clone_of_a_suboptimal_expert():
    policy = wb.clone(wb.record("CartPole-v1", lambda obs: int(obs[2] > 0)), max_updates=200)
    run = wb.experiment("ppo", "CartPole-v1", policy=policy)
    assert 30 < run.evaluate().mean < 60
    while run.evaluate().mean < 400:
        assert run.steps < 50_000
        run.train(4096, progress=False)


def test_cloning_speeds_up_ppo_on_mountain_car():
    both, alone = (wb.experiment("ppo", "MountainCar-v0", demos=demos) for demos in (scripted("MountainCar-v0"), None))
    for run in (both, alone):
        run.train(16_384, progress=False)
    assert both.evaluate(50).mean > -120 > alone.evaluate(20).mean
    assert both.history.logs.step.tolist() == list(range(1024, 16_385, 1024))


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", {}), ("ppo", {"memory_size": 8}), ("sac", {}), ("td3", {})]
)
def test_split_training_matches_one_call_and_leaves_global_generators_unchanged(algorithm, settings):
    def get_global_rng_state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, demos = get_global_rng_state(), wb.record("Pendulum-v1", wb.scripted_expert("Pendulum-v1"), 2, max_steps=10)
    parts, uninterrupted = (
        create_small_run(algorithm, "Pendulum-v1", demos=demos, bc_steps=90, **settings) for _ in range(2)
    )
    for steps in (21, 11, 37, 31):
        parts.train(steps, progress=False)
        parts.evaluate(1, max_steps=200)
        wb.compare_actions(parts.agent, demos)
    uninterrupted.train(100, progress=False)
    assert_runs_equal(parts, uninterrupted)
    assert parts.history.logs.equals(uninterrupted.history.logs)
    assert uninterrupted.history.logs.step.iloc[0] == uninterrupted.history.updates.step.iloc[0]
    first, other = (wb.Run(wb.clone(demos, max_updates=3, **settings), []) for _ in range(2))
    assert torch.equal(flatten_weights(first), flatten_weights(other)) and get_global_rng_state() == before


def test_zero_cloning_strength_matches_a_run_without_cloning():
    cloning, plain = (
        create_small_run("ppo", demos=scripted("CartPole-v1", 1), bc_strength=0, lr=1e-3, center=False),
        create_small_run("ppo"),
    )
    for run in (cloning, plain):
        run.train(100, progress=False)
    assert_runs_equal(cloning, plain)


def test_dagger_labels_the_states_that_the_clone_visits():
    env, expert = "Pendulum-v1", wb.scripted_expert("Pendulum-v1")
    few = wb.record(env, expert, 2)
    policy = wb.dagger(env, expert, rounds=3, episodes=5, demos=few, max_updates=1500)
    steps = policy.demos.transitions()
    assert len(policy.demos) == 17 and np.array_equal(steps.action, [expert(obs) for obs in steps.obs])
    assert wb.evaluate(env, policy).mean > -250 > wb.evaluate(env, wb.clone(few)).mean


def test_invalid_arguments_raise(pendulum):
    cart = scripted("CartPole-v1", 1)
    for call, message in [
        (lambda: wb.experiment("ppo", "Pendulum-v1", demos=cart), "CartPole-v1 does not fit"),
        (lambda: wb.experiment("dqn", "CartPole-v1", demos=cart), r"add_to\(buffer\)"),
        (lambda: wb.experiment("ppo", "CartPole-v1", bc_steps=5), "no effect without demos"),
        (lambda: wb.experiment("sac", "MountainCarContinuous-v0", policy=pendulum), "observation_space"),
        (lambda: wb.experiment("ppo", "Pendulum-v1", policy=pendulum, stack=2), "stack=1"),
        (lambda: wb.experiment("ppo", "CartPole-v1", memory_size=7), "even"),
        (lambda: wb.clone(cart[:0]), "no episodes"),
        (lambda: wb.clone(cart + cart, hiden=(8,)), "Did you mean 'hidden'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
