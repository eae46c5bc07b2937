import copy
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.toys import Masked, create_small_run, flatten_weights
from workbench.execution.cpu import gemm
from workbench.execution.dispatcher import Dispatcher


def create_hybrid_env():
    env = gym.make("Pendulum-v1")
    space = spaces.Tuple((spaces.MultiDiscrete([2, 3]), env.action_space))
    return gym.wrappers.TransformAction(env, lambda action: action[1] * action[0][0], space)


CASES = [
    ("dqn", None, {"prioritized": True, "normalize": True}),
    ("dqn", None, {"double": False, "dueling": False, "stack": 2, "hidden": (96, 96), "batch_size": 64}),
    ("dqn", Masked, {}),
    ("dqn", "workbench/Catch-v0", {"stack": 2}),
    ("dqn", "workbench/BitFlip-v0", {"hindsight": True}),
    ("sac", None, {"hidden": (96, 96), "batch_size": 64, "max_grad_norm": 1}),
    ("sac", "workbench/Maze-v0", {"hindsight": True, "prioritized": True, "normalize": True}),
    ("td3", "workbench/Maze-v0", {"action_penalty": 0.5}),
    ("ppo", Masked, {"entropy_coef": 0.1}),
    ("ppo", create_hybrid_env, {"entropy_coef": 0.1}),
    ("ppo", "Pendulum-v1", {"batch_size": 1}),
]


@pytest.mark.parametrize(("algorithm", "env", "settings"), CASES)
def test_replayed_updates_match_autograd(algorithm, env, settings):
    run = create_small_run(algorithm, env, **settings)
    batches = []
    run.stages.append(lambda ctx: ctx.train_data is not None and batches.append(ctx.train_data))
    run.train(160, progress=False)
    assert run.agent.dispatcher.program_count > 0
    replayed, eager = run.agent, copy.deepcopy(run.agent)
    eager.tape = False
    for batch in batches[-4:]:
        actual, expected = replayed.update(batch), eager.update(batch)
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert actual[name] == pytest.approx(value, rel=2e-3, abs=2e-5), name
    assert eager.dispatcher.program_count == 0
    for parameter, reference in zip(replayed.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(parameter, reference, atol=1e-4, rtol=0)


def test_updates_match_where_matrix_products_fall_back_to_torch(monkeypatch):
    monkeypatch.setattr(gemm, "HAS_MATRIX_HARDWARE", True)
    test_replayed_updates_match_autograd("dqn", "workbench/Catch-v0", {"hidden": (96, 96), "batch_size": 64})


@pytest.fixture
def trained_run():
    run = create_small_run("dqn")
    run.train(40, progress=False)
    return run


def test_custom_loss_is_called_every_time(trained_run):
    scales = iter(range(100))
    trained_run.agent.loss = functools.wraps(wb.dqn_loss)(
        lambda agent, batch: wb.dqn_loss(agent, batch)[0] * 0 + next(scales)
    )
    trained_run.train(8, progress=False)
    assert trained_run.history.updates.loss.tail(4).tolist() == [0, 1, 2, 3]


def test_hooks_are_called(trained_run):
    calls = []
    hook = trained_run.agent.network.heads[0].register_forward_hook(lambda *_: calls.append(1))
    trained_run.act(np.zeros(4))
    trained_run.act(np.zeros(4))
    hook.remove()
    assert len(calls) == 2


def test_replaced_and_frozen_weights_invalidate_the_capture(trained_run):
    network, obs = trained_run.agent.network, np.ones((1, 4), np.float32)
    assert trained_run.agent.explain(obs)[0].values.any()
    size = len(torch.nn.utils.parameters_to_vector(network.parameters()))
    torch.nn.utils.vector_to_parameters(torch.zeros(size), network.parameters())
    assert not trained_run.agent.explain(obs)[0].values.any()
    network.heads[0].weight0.requires_grad_(False)
    before = flatten_weights(trained_run)
    trained_run.train(8, progress=False)
    assert not network.heads[0].weight0.any()
    assert not torch.equal(flatten_weights(trained_run), before)


def test_changed_setting_applies_to_a_replayed_loss():
    run = create_small_run("ppo", lr=0.01)
    run.train(32, progress=False)
    run.set(clip=1e-9)
    run.train(32, progress=False)
    assert run.history.updates.clipped.iloc[-1] > 0.9


def test_replaced_layer_is_used_for_inference_and_rejected_for_training(trained_run):
    agent, obs = trained_run.agent, np.ones((1, 4), np.float32)
    agent.explain(obs)
    agent.load_state_dict(create_small_run("dqn", seed=5).agent.state_dict(), assign=True)
    assert agent.explain(obs)[0].values == pytest.approx(agent.network(torch.ones(1, 4)).detach().numpy(), abs=1e-5)
    with pytest.raises(RuntimeError, match="has been replaced"):
        trained_run.train(8, progress=False)


def test_agent_sent_to_another_process_trains_identically(trained_run):
    unpickled, batch = pickle.loads(pickle.dumps(trained_run.agent)), trained_run.buffer.sample(16)
    assert [unpickled.update(batch)["loss"] for _ in range(5)] == [
        trained_run.agent.update(batch)["loss"] for _ in range(5)
    ]


def test_capture_in_inference_mode_replays_outside_it():
    run = create_small_run("dqn", hidden=(256, 256))
    with torch.inference_mode():
        first = run.act(np.ones(4))
    assert run.act(np.ones(4)) == first


def test_ppo_schedules_apply_at_each_update_without_recapture(monkeypatch):
    clip, entropy_coef = wb.Linear(0.2, 0, 128), wb.Linear(0.5, 0, 128)
    scheduled, constant = (
        create_small_run("ppo", clip=clip, entropy_coef=entropy_coef, lr=0.02),
        create_small_run("ppo", lr=0.02),
    )

    def set_constants(ctx):
        constant.agent.clip, constant.agent.entropy_coef = clip(ctx.env_step), entropy_coef(ctx.env_step)

    constant.agent.tape = False
    constant.stages.insert(1, set_constants)
    constant.train(160, progress=False)
    scheduled.train(64, progress=False)
    monkeypatch.delattr(Dispatcher, "_capture")
    scheduled.train(96, progress=False)
    actual, expected = (run.history.updates[["loss", "policy_loss"]] for run in (scheduled, constant))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(ValueError, match="clip"):
        scheduled.set(clip=wb.Linear(0.2, -0.1, 10))
