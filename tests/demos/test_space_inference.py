import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb


@pytest.fixture
def load_arrays(tmp_path):
    def load_arrays(obs, actions):
        np.savez(tmp_path / "a.npz", obs=obs, actions=actions, dones=np.arange(len(obs)) % 50 == 49)
        return wb.load_demonstrations(tmp_path / "a.npz")

    return load_arrays


@pytest.mark.parametrize(("scale", "shift"), [([100, 0.5], 0), (0.001, 0), (1, 1000)])
def test_every_dimension_of_an_action_is_cloned_whatever_its_scale(load_arrays, scale, shift):
    obs = np.random.default_rng(0).normal(size=(1000, 3))
    actions = np.tanh(obs[:, :2]) * scale + shift
    demos = load_arrays(obs, actions)
    error = wb.compare_actions(wb.clone(demos, max_updates=800), demos).actions - actions
    assert (np.sqrt(np.square(error).mean(0)) < 0.15 * actions.std(0)).all()


@pytest.mark.parametrize("source", [(np.uint8, 255), (np.float32, 1), (np.float32, 255), (np.uint8, 1)])
@pytest.mark.parametrize("target", [(np.uint8, 255), (np.float32, 1)])
def test_images_are_converted_to_the_env_scale(load_arrays, source, target):
    demos = load_arrays(np.full((3, 8, 8, 3), source[1], source[0]), np.zeros(3, int))
    actual = demos.in_spaces(spaces.Box(0, target[1], (8, 8, 3), target[0]), spaces.Discrete(2)).observations
    # uint8 images are not rescaled for a uint8 space: they may just be dark.
    assert (actual == (source[1] if source[0] == target[0] == np.uint8 else target[1])).all()


@pytest.mark.parametrize(
    ("narrow", "wide", "space"),
    [([0, 1], [0, 2], spaces.Discrete(3)), ([[-1.0], [1.0]], [[-2.0], [2.0]], spaces.Box(-2, 2, (1,)))],
)
def test_joining_merges_inferred_spaces_in_either_order(load_arrays, narrow, wide, space):
    first, second = (load_arrays(np.eye(2), np.array(actions)) for actions in (narrow, wide))
    assert (first + second).action_space == (second + first).action_space == space


def test_policy_for_another_env_is_rejected():
    with pytest.raises(ValueError, match="The policy is for"):
        wb.evaluate("Acrobot-v1", wb.experiment("ppo", "CartPole-v1"))


def test_run_buffer_rejects_actions_outside_the_env_space(load_arrays):
    run = wb.experiment("dqn", "CartPole-v1")
    with pytest.raises(ValueError, match="lies outside Discrete"):
        load_arrays(np.eye(4), np.arange(4)).add_to(run.buffer)
    assert len(run.buffer) == 0


@pytest.mark.parametrize("steps", [50, 1000])
def test_clone_stops_at_max_updates(load_arrays, steps):
    demos = load_arrays(np.random.default_rng(0).normal(size=(2 * steps, 3)), np.arange(2 * steps) % 2)
    assert wb.clone(demos, max_updates=130).losses[-1][0] == 130
