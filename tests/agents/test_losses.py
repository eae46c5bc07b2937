import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from tests.toys import create_small_run, flatten_weights

LINE = spaces.Box(-100, 100, (1,))


class Constant(nn.Module):
    """Gives the same row for every input, and keeps the last input."""

    def __init__(self, *row):
        super().__init__()
        self.row = nn.Parameter(torch.tensor(row, dtype=torch.float32))

    def forward(self, obs, action=None):
        self.saw = obs
        return self.row.expand(len(obs), -1) + (0 if action is None else 0 * action.sum(1, keepdim=True))


def step(action, **fields):
    obs = np.zeros((1, 1), np.float32)
    return wb.Batch(obs=obs, action=np.array([action]), reward=[1.0], next_obs=obs, discount=[0.5], **fields)


@pytest.mark.parametrize(
    ("double", "mask", "next_value"),
    [(True, None, 20), (False, None, 30), (True, [1, 0, 1], 10), (False, [1, 1, 0], 20)],
)
def test_dqn_targets(double, mask, next_value):
    agent = wb.DQN(LINE, spaces.Discrete(3, start=5), network=Constant(2, 3, 1), double=double)
    agent.target.network.row.data = torch.tensor([10.0, 20.0, 30.0])
    info = {} if mask is None else {"info": {"action_mask": [mask]}}
    metrics = agent.update(step(7, weight=[0.25], **info))
    error = 1 + 0.5 * next_value - 1
    assert metrics["td_error"].tolist() == [error]
    assert metrics["loss"] == 0.25 * (error - 0.5)
    assert agent.act([0.0]) == 6
    assert agent.act([0.0], action_mask=[1, 0, 1]) == 5


def test_priority_is_the_unweighted_error():
    agent, buffer = wb.DQN(LINE, spaces.Discrete(1), network=Constant(2)), wb.PrioritizedReplayBuffer(8, 1, 1, seed=0)
    for _ in range(8):
        buffer.add([0.0], 0, 0, [0.0], True)
    buffer.update_priorities(range(8), [1, 1, 1, 1, 1, 1, 4, 4])
    ctx = wb.Context()
    wb.OffPolicyLearner(agent, buffer, batch_size=8)(ctx)
    assert ctx.train_data.weight.min() == pytest.approx(0.25)
    assert buffer.priorities(ctx.train_data.id).tolist() == [2 + buffer.epsilon] * 8


def test_dqn_updates_its_target_at_the_interval():
    agent = wb.DQN(LINE, spaces.Discrete(2), network=Constant(0, 0), target_every=3)
    for update in range(1, 7):
        agent.update(step(0))
        assert torch.equal(agent.target.network.row, agent.network.row) == (update % 3 == 0)


def test_sac_targets_use_the_smaller_critic_and_the_entropy():
    agent = wb.SAC(
        LINE, spaces.Box(-2, 2, (1,)), actor=Constant(0, -1), critic=[Constant(4), Constant(6)], temperature=0.5, seed=0
    )
    log_prob = copy.deepcopy(agent).sample(torch.zeros(1, 1))[1].item()
    target = 1 + 0.5 * (4 - 0.5 * log_prob)
    assert agent.update(step([1.0]))["loss"] == pytest.approx(((4 - target) ** 2 + (6 - target) ** 2) / 2)


@pytest.mark.parametrize(("target_entropy", "direction"), [(10, 1), (-50, -1)])
def test_temperature_moves_towards_the_target_entropy(target_entropy, direction):
    agent = wb.SAC(LINE, LINE, target_entropy=target_entropy, seed=0)
    agent.update(step([1.0]))
    agent.actor_loss = lambda agent, batch: wb.sac_actor_loss(agent, batch)[0]  # reports no entropy
    agent.update(step([1.0]))
    assert agent.log_temperature.item() == pytest.approx(direction * 2e-3, rel=0.05)


def test_td3_targets_and_delay():
    agent = wb.TD3(LINE, LINE, actor=Constant(0), critic=[Constant(4), Constant(6)])
    first, second = agent.update(step([1.0])), agent.update(step([1.0]))
    assert first["loss"] == (1**2 + 3**2) / 2
    assert ("actor_loss" in first, second["actor_loss"]) == (False, pytest.approx(-4, abs=0.01))


def test_td3_target_noise_is_per_row_and_scales_with_the_range():
    space = spaces.Box(np.float32([-1, 0]), np.float32([1, 20]))
    agent = wb.TD3(LINE, space, actor=Constant(0, 0), target_noise_clip=10, seed=0)
    actions = agent.actions.decode_actions(None, agent.target_action(torch.zeros(20_000, 1)).numpy())
    assert actions.std(0) == pytest.approx([0.2, 2], rel=0.02)
    assert actions.mean(0) == pytest.approx([0, 10], abs=0.05)


class Even(Constant):
    def forward(self, obs):
        return super().forward(obs), obs[:, 0]


def test_ppo_clips_the_ratio():
    agent = wb.PPO(LINE, spaces.Discrete(2), network=Even(0, 0), normalize=False)
    batch = wb.Batch(
        obs=np.ones((2, 1)), action=[0, 1], log_prob=np.log([0.25, 0.25]), advantage=[1.0, -1.0], returns=[3.0, 3.0]
    )
    metrics = agent.update(batch)  # both ratios are 2, and advantages become ±√½
    assert metrics["policy_loss"] == pytest.approx(-(1.2 - 2) / 2 * 0.5**0.5)
    assert (metrics["value_loss"], metrics["clipped"], metrics["entropy"]) == (4, 1, pytest.approx(np.log(2)))


def test_ppo_bootstraps_from_the_final_observation_at_a_time_limit():
    agent, buffer, ctx = (
        wb.PPO(LINE, spaces.Discrete(2), network=Even(0, 0), normalize=False),
        wb.ReplayBuffer(2),
        wb.Context(),
    )
    learner = wb.OnPolicyLearner(agent, buffer, 2, 1, gamma=0.9)
    buffer.add([2.0], 0, 1, [10.0], False, True)
    buffer.add([100.0], 0, 0, [0.0], True)
    learner(ctx)
    assert sorted(ctx.train_data.advantage) == pytest.approx([-100, 8])


def test_normaliser_is_in_the_state_dict_and_updates_only_in_training():
    trained, loaded = (wb.PPO(LINE, spaces.Discrete(2), network=Even(0, 0)) for _ in range(2))
    trained.inputs.update_statistics(np.array([[8.0], [12.0]]), trained.device)
    loaded.load_state_dict(trained.state_dict())
    for agent in (trained, loaded, loaded):
        agent.act([12.0])
        assert agent.network.saw.tolist() == [[1]]


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "ppo"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda loss: loss * np.nan, "loss is nan"), (lambda loss: (loss * 0).sqrt(), "gradient of loss is nan")],
)
def test_non_finite_loss_raises_before_the_weights_change(algorithm, spoil, message):
    run = create_small_run(algorithm, normalize=False)
    run.train(64, progress=False)
    default, before = run.agent.loss, flatten_weights(run)
    run.agent.loss = lambda agent, batch: spoil(default(agent, batch)[0])
    with pytest.raises(wb.NonFiniteError, match=rf"{message} at env step (66|96) "):
        run.train(64, progress=False)
    assert torch.equal(flatten_weights(run), before)
    run.agent.loss = default
    run.train(64, progress=False)
    assert flatten_weights(run).isfinite().all()


@pytest.mark.parametrize("field", ["obs", "next_obs", "reward"])
def test_invalid_batch_error_names_the_field(field):
    agent, batch = wb.DQN(LINE, spaces.Discrete(2), seed=0), step(0)
    agent.update(batch)
    before = copy.deepcopy(agent.state_dict())
    batch[field] = batch[field] * np.nan
    with pytest.raises(wb.NonFiniteError, match=f"batch.{field} is not finite"):
        agent.update(batch)
    torch.testing.assert_close(agent.state_dict(), before, atol=0, rtol=0)


def test_empty_mask_or_nan_values_never_default_to_action_0():
    obs = np.zeros((2, 1), np.float32)
    with pytest.raises(ValueError, match="no action in row 1"):
        wb.DQN(LINE, spaces.Discrete(2)).greedy(obs, np.array([[True, False], [False, False]]))
    with pytest.raises(wb.NonFiniteError, match="row 0"):
        wb.DQN(LINE, spaces.Discrete(2), network=Constant(np.nan, 0)).greedy(obs)


def test_invalid_networks_and_losses_raise():
    with pytest.raises(ValueError, match=r"must return shape \[3, 2\], but it returned \[3, 1\]"):
        wb.DQN(LINE, spaces.Discrete(2), network=Constant(0))
    agent = wb.DQN(LINE, spaces.Discrete(2), loss=lambda agent, batch: agent.network(batch.obs))
    with pytest.raises(ValueError, match="one number"):
        agent.update(step(0))
    with pytest.raises(AttributeError, match="old network"):
        agent.network = Constant(0, 0)


def test_custom_networks_train_in_training_mode_and_act_in_evaluation_mode():
    run = create_small_run("dqn", network=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)))
    run.train(40, progress=False)
    tracked = run.agent.network[0].num_batches_tracked.item()
    run.evaluate(1)
    assert run.agent.network[0].num_batches_tracked == tracked > 0


@pytest.mark.parametrize("persistence", [1, 10])
def test_persistence_repeats_random_actions_and_preserves_their_fraction(persistence):
    agent = wb.DQN(spaces.Box(-1, 1, (1,)), spaces.Discrete(50), epsilon=0.3, persistence=persistence, seed=0)
    obs = np.zeros((40, 1), np.float32)
    actions = np.array([agent.explore(obs) for _ in range(1000)])
    random = actions != agent.greedy(obs)
    assert random.mean() == pytest.approx(0.3, abs=0.03)
    assert (actions[1:] == actions[:-1])[random[1:]].mean() == pytest.approx(1 - 1 / persistence, abs=0.02)


def test_td3_target_actor_is_updated_during_critic_warmup():
    run = create_small_run("td3", critic_head_start=1000, tau=1.0)
    run.agent.actor.heads[0].bias0.data.fill_(3)  # as cloning beside RL would change it
    run.train(40, progress=False)
    assert run.agent.actor_target.network.heads[0].bias0.tolist() == [3] * 16
