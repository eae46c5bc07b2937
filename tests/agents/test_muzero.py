import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from tests.boards import Nim
from tests.toys import flatten_weights

VARIANTS = ["muzero", "efficientzero", "sampled-efficientzero", "gumbel-muzero"]
LINE, CHOICE = spaces.Box(-100, 100, (1,)), spaces.Discrete(2)


def targets(rewards, ending, n_step, gamma=0.5, game=None, **options):
    """The decoded targets from an episode's first step, where the network values observation i at 2ⁱ."""
    agent = wb.MuZero(*(game.spaces if game else (LINE, CHOICE)), game=game, gamma=gamma, unroll=3, seed=0, **options)
    agent.value = lambda obs: 2.0 ** obs[:, 0]
    buffer = wb.PrioritizedReplayBuffer(100, epsilon=0, seed=0)
    for index, reward in enumerate(rewards):
        last = index == len(rewards) - 1
        buffer.add([index], 1, reward, [index + 1], last and ending == "terminated", last and ending == "truncated")
    buffer.update_info(range(len(rewards)), {"search_policy": np.eye(*agent.actions.branches)[[1] * len(rewards)]})
    if ending != "open":
        buffer.add([0], 0, 100.0, [1], True)
    buffer.update_priorities(buffer.ids, np.array(buffer.ids) == 0)
    batch, error = agent.create_training_batch(
        wb.SequenceLearner(agent, buffer, 1, n_step=n_step)._sample(agent.discount)
    )

    def decode_bins(bins):
        return [round(float(agent.support.decode(np.log(row + 1e-30))), 2) if row.any() else None for row in bins[0]]

    return {"value": decode_bins(batch.value), "reward": decode_bins(batch.reward), "policy": batch.policy[0], **error}


def test_value_targets_bootstrap_after_n_steps():
    actual = targets([1, 2, 3, 4, 5, 6], "open", n_step=2)
    assert actual["value"] == [1 + 1 + 4 / 4, 2 + 1.5 + 8 / 4, 3 + 2 + 16 / 4, 4 + 2.5 + 32 / 4]
    assert actual["reward"] == [1, 2, 3] and actual["td_error"] == pytest.approx([3 - 1])


def test_targets_after_termination_are_zero_with_no_policy():
    actual = targets([1, 2], "terminated", n_step=3)
    assert (actual["value"], actual["reward"]) == ([2, 2, 0, 0], [1, 2, 0])
    assert actual["policy"].tolist() == [[0, 1], [0, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize("ending", ["truncated", "open"])
def test_time_limit_bootstraps_from_the_final_observation_and_has_no_targets_beyond(ending):
    actual = targets([1, 2], ending, n_step=3)
    assert (actual["value"], actual["reward"]) == ([1 + 1 + 4 / 4, 2 + 4 / 2, None, None], [1, 2, None])


def test_values_change_sign_with_the_player():
    assert targets([0, 1], "terminated", n_step=9, gamma=1, game=Nim())["value"] == [-1, 1, 0, 0]
    assert targets([0, 0, 0, 0, 0], "open", n_step=1, gamma=1, game=Nim())["value"] == [-2, -4, -8, -16]


def test_value_prefix_sums_the_rewards():
    assert targets([1, 2], "terminated", n_step=1, value_prefix=True)["reward"] == [1, 3, 3]


def test_support_grows_so_that_no_target_is_clipped():
    assert targets([-5000], "terminated", n_step=1)["value"][0] == pytest.approx(-5000, rel=1e-4)


class Lock(gym.Env):
    """Only the same hidden choice twice pays, and only at the end. With continuous actions, so does being near it."""

    observation_space = spaces.Box(-1, 2, (3,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 10, (1,)) if continuous else spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.integers(2), 0, 1], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        assert action in self.action_space
        miss = abs(action[0] - 2 - 6 * self.state[0]) / 6 if np.ndim(action) else abs(action - 5 - self.state[0])
        self.state[1:] = self.state[1] + 1, self.state[2] * max(1 - miss, 0)
        over = bool(self.state[1] == 2)
        return self.state.copy(), float(self.state[2]) * over, over, False, {}


def quick(variant, env=Lock, **settings):
    brief = {"hidden": (64,), "batch_size": 64, "unroll": 2, "n_step": 1, "reanalyse": 1, "updates_per_collect": 4}
    return wb.experiment(variant, env, **brief | settings)


@pytest.mark.parametrize(
    ("variant", "continuous"), [*((variant, False) for variant in VARIANTS), ("sampled-efficientzero", True)]
)
def test_each_variant_learns_a_small_task_and_its_model(variant, continuous):
    run = quick(variant, lambda: Lock(continuous))
    run.train(4000, progress=False)
    assert run.evaluate(20).mean > (0.65 if continuous else 0.99)  # random actions get under 0.3
    _, imagined, real = run.plans().foresight(0)["reward"]
    assert imagined == pytest.approx(real, abs=0.25)


@pytest.mark.parametrize("variant", ["muzero", "gumbel-muzero"])
def test_muzero_learns_a_game_by_self_play(variant):
    run = quick(variant, Nim(7), latent_size=32, n_step=2)
    run.train(20_000, progress=False)
    assert [run.act([stones]) + 1 for stones in (1, 2, 3, 5, 6, 7)] == [1, 2, 3, 1, 2, 3]


class Lamp(gym.Env):
    """Say which half of a picture is lit."""

    observation_space, action_space = spaces.Box(0, 255, (10, 10, 1), np.uint8), CHOICE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.picture = self.np_random.integers(2), np.zeros((10, 10, 1), np.uint8)
        self.picture[self.np_random.integers(10), 5 * self.side + self.np_random.integers(5)] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}


def test_images_get_a_convolutional_model_that_learns():
    run = quick("gumbel-muzero", Lamp, unroll=1, stack=2, simulations=2, reanalyse=0, batch_size=32, lr=3e-3)
    run.train(1600, progress=False)
    assert run.evaluate(50).mean > 0.9
    assert run.plans().searches[0].tree.state(0, 1)[0].shape == (16, 5, 5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_inspection_and_pausing_do_not_affect_training(variant):
    uninterrupted, parts = (quick(variant, "CartPole-v1", prioritized=True, warmup_steps=64) for _ in range(2))
    uninterrupted.train(640, progress=False)
    parts.train(300, progress=False)
    parts.evaluate(2), parts.plans().searches[0].again(simulations=3), parts.act(np.zeros(4))
    parts.train(340, progress=False)
    assert torch.equal(flatten_weights(uninterrupted), flatten_weights(parts))
    assert len(np.unique(uninterrupted.buffer.priorities())) > 100


@pytest.mark.parametrize(("variant", "env"), [("muzero", "CartPole-v1"), ("sampled-efficientzero", "Pendulum-v1")])
def test_replayed_updates_match_autograd(variant, env):
    run = quick(variant, env, warmup_steps=64)
    run.train(400, progress=False)
    batch, _ = run.agent.create_training_batch(run.stages[1]._sample(run.agent.discount))
    run.agent.lr, gradients = 0.0, []
    for run.agent.tape in (True, False):
        run.agent.run_train_step(run.agent.train_step, batch)
        gradients += [item.flat.clone() for item in run.agent.optimizer._gradients.values()]
    assert gradients[0].abs().max() > 1e-3
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_reanalysis_replaces_old_targets_and_respects_masks():
    class Masked(Lock):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": np.array([0, 1])}

    actual = {}
    for reanalyse in (0, 4):
        run = quick("muzero", Masked, reanalyse=reanalyse, warmup_steps=64)
        run.train(512, progress=False)
        actual[reanalyse] = run.buffer[:64]
    assert not actual[0].info._search_policy.any() and actual[4].info._search_policy.all()
    assert actual[4].info.search_policy[actual[4].obs[:, 1] == 0].tolist() == [[0, 1]] * 32


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2 * 4 + 2, 8)

    def forward(self, latent, action):
        after = self.layer(torch.cat((latent.flatten(1), action), 1)).tanh()
        return after.view(-1, 2, 4), after


def test_networks_and_the_loss_can_be_replaced():
    def loss(agent, batch):
        total, terms = wb.muzero_loss(agent, batch)
        return total, terms | {"mine": total}

    torch.manual_seed(0)
    representation = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Unflatten(1, (2, 4)))
    run = quick("gumbel-muzero", representation=representation, dynamics=Dynamics(), loss=loss, lr=1e-2)
    run.train(4000, progress=False)
    assert run.evaluate(20).mean > 0.99 and "mine" in run.history.updates
    with pytest.raises(ValueError, match=r"prediction must return \[3, 2\] and \[3, 31\], but it returned \[3, 2\]"):
        quick("muzero", prediction=nn.Linear(32, 2))


def test_unsupported_spaces_raise():
    with pytest.raises(ValueError, match="Use PPO"):
        wb.MuZero(LINE, spaces.MultiDiscrete([2, 2]))
    with pytest.raises(ValueError, match="needs the rules"):
        wb.experiment("alphazero", "CartPole-v1")
    with pytest.raises(TypeError, match="SequenceLearner"):
        wb.OffPolicyLearner(wb.MuZero(LINE, CHOICE), wb.ReplayBuffer(10))


def test_repeated_search_after_training_uses_one_model():
    run, obs = quick("efficientzero", warmup_steps=64), np.array([[0, 0, 1]])
    before = run.agent.search(obs)
    run.train(200, progress=False)
    assert before.again().value == run.agent.search(obs).value != before.value
    with pytest.raises(ValueError, match=r"takes a batch: obs must have shape \['B', 3\], not \[3\]"):
        run.agent.search(obs[0])
