"""`critic_lr`, `layer_norm`, `target_kl`, `normalize_rewards` and stochastic evaluation."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run, flatten_weights


def get_actor_and_critic(agent):
    return agent.network.heads if isinstance(agent, wb.PPO) else (agent.actor, agent.critic)


def list_changes(run, step_count):
    """Whether training changes the actor, and whether it changes the critic."""
    networks = get_actor_and_critic(run.agent)
    before = [parameters_to_vector(network.parameters()) for network in networks]
    run.train(step_count, progress=False)
    return [not parameters_to_vector(net.parameters()).equal(old) for net, old in zip(networks, before, strict=True)]


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", {}), ("sac", {}), ("td3", {"optimizer": partial(torch.optim.SGD, lr=1)})]
)
def test_the_critic_follows_its_own_schedule(algorithm, settings, tmp_path):
    run = create_small_run(algorithm, lr=0, critic_lr=wb.Linear(1e-2, 0, 64), **settings)
    assert list_changes(run, 64) == [False, True]
    run.set(lr=1e-2)
    run.save(tmp_path)
    assert list_changes(run, 32) == [True, False]
    assert list_changes(wb.load(tmp_path, **settings), 32) == [True, False]


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "ppo"])
def test_layer_norm_makes_values_invariant_to_the_scale_of_the_first_layer(algorithm):
    agent = create_small_run(algorithm, layer_norm=True).agent
    head = (agent.critic if algorithm == "sac" else agent.network).heads[-1]
    obs = agent.rng.normal(size=(4, *agent.observation_space.shape)).astype("float32")
    expected = agent.predict_value(obs)
    with torch.no_grad():
        head.weight0 *= 10
        head.bias0 *= 10
    assert agent.predict_value(obs) == pytest.approx(expected, abs=1e-3)


def test_target_kl_ends_the_epochs_at_the_first_update_beyond_it():
    run = create_small_run("ppo", lr=0.03, epochs=30, target_kl=0.01)
    run.train(32, progress=False)
    *earlier, last = run.history.updates.kl
    assert max(earlier) <= 0.015 < last and len(earlier) < 59
    with pytest.raises(ValueError, match="needs the metric 'kl'"):
        create_small_run("pqn", target_kl=0.01).train(32, progress=False)


@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", {"stack": 2}), ("dqn", {"persistence": 3})])
def test_stochastic_evaluation_samples_repeatably_and_does_not_affect_training(algorithm, settings):
    run = create_small_run(algorithm, eval_every=32, eval_episodes=3, eval_stochastic=True, **settings)
    reference = create_small_run(algorithm, **settings)
    for trained in (run, reference):
        trained.train(64, progress=False)
    assert_runs_equal(run, reference)
    sampled = run.evaluate(3, stochastic=True)
    assert sampled.mean == run.history.evaluations["return"].iloc[-1]
    assert sampled.returns.tolist() != run.evaluate(3).returns.tolist()


@pytest.mark.parametrize("algorithm", ["dqn", "pqn"])
def test_normalize_rewards_makes_learning_independent_of_the_reward_unit(algorithm, tmp_path):
    def create_env():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 1024 * reward)

    run, reference = (create_small_run(algorithm, env, normalize_rewards=True) for env in (create_env, None))
    run.train(32, progress=False)
    run.save(tmp_path)
    run = wb.load(tmp_path, create_env)
    run.train(32, progress=False)
    reference.train(64, progress=False)
    assert torch.equal(flatten_weights(run), flatten_weights(reference))
