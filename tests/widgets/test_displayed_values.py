"""What the inspector, browser, recorder, player and hindsight explorer show, against the library's own values."""

import dataclasses
import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import workbench as wb
from tests.toys import add_episode, compute_sparse_reward, create_goal_observations, create_small_run, is_goal_reached
from tests.widgets.test_panels import click, unpack_floats
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.core.images import ImageEncoder
from workbench.widgets import BufferInspector, DemonstrationBrowser, EpisodePlayer, HindsightExplorer, Recorder
from workbench.widgets.keymap import Keymap


class UniformFrames(gym.Env):
    """Step t observes an image filled with `levels[t]`."""

    def __init__(self, levels=(0, 1), low=0, high=1, action_start=0):
        self.observation_space = spaces.Box(low, high, (8, 8, 3), np.float32)
        self.action_space, self.levels = spaces.Discrete(2, start=action_start), levels

    def reset(self, *, seed=None, options=None):
        self.index = 0
        return np.full((8, 8, 3), self.levels[0], np.float32), {}

    def step(self, action):
        self.index += 1
        obs = np.full((8, 8, 3), self.levels[self.index], np.float32)
        return obs, 0.0, self.index == len(self.levels) - 1, False, {}


def get_brightness(jpeg):
    return float(np.mean(Image.open(io.BytesIO(jpeg))))


def get_field(inspector, name):
    return float(dict(inspector.state["step"]["fields"])[name])


@pytest.mark.parametrize(
    ("levels", "low", "high", "expected"),
    [
        ((1, 0.2, 0, 0.6), 0, 1, [255, 51, 0, 153]),
        ((0, -1, 0.6, 0), -1, 1, [128, 0, 204, 128]),
        ((1, 51, 200, 0), 0, 255, [1, 51, 200, 0]),
        ((0, 2, -2, 8), -np.inf, np.inf, [51, 102, 0, 255]),
    ],
)
def test_float_images_have_one_scale_in_every_widget(levels, low, high, expected):
    def make_env():
        return UniformFrames(levels, low, high)

    run = create_small_run("dqn", make_env)
    run.train(6, progress=False)
    inspector, browser = BufferInspector(run), DemonstrationBrowser(wb.record(make_env, lambda obs: 0, 1))
    recorder, shown = Recorder(make_env), {"inspector": [], "browser": [], "recorder": []}
    for _ in range(3):  # a live recording learns an unbounded range as it goes
        recorder.press(["arrowleft"])
    recorder.discard()
    for step in range(3):
        inspector.select(step)
        browser.show(0, step)
        shown["inspector"].append(inspector.state["step"]["stacks"][0]["frames"][0])
        shown["browser"].append(browser.state["sensors"][0]["picture"])
        shown["recorder"].append(recorder.state["frame"])
        recorder.press(["arrowleft"])
    for name, frames in shown.items():
        assert list(map(get_brightness, frames)) == pytest.approx(expected[:3], abs=1), name
    player = EpisodePlayer(run.watch())
    assert list(map(get_brightness, player.state["frames"])) == pytest.approx(expected, abs=1)
    assert [axes.images[0].get_array().mean() for axes in player.figure().axes[:4]] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (None, np.float32(1), 255),
        (None, np.float32("nan"), 0),
        (None, np.float32("inf"), 255),
        (None, np.True_, 255),
        (None, np.uint8(51), 51),
        (spaces.Box(0, 255, (8, 8), np.uint8), np.uint8(1), 255),
        (spaces.Box(0, 10, (8, 8), np.uint8), np.uint8(2), 51),
        (spaces.Box(0, 1, (8, 8)), np.float32(7), 255),
        (spaces.Box(-3e38, 3e38, (8, 8)), np.float32(0.2), 51),
    ],
)
def test_masks_and_values_outside_the_range_are_encoded(space, value, expected):
    assert get_brightness(ImageEncoder(space).encode_frame(np.full((8, 8), value))) == pytest.approx(expected, abs=1)


def test_inspector_follows_the_runs_values_until_they_are_previewed():
    run = create_small_run("dqn", prioritized=True, n_step=2)
    run.buffer.beta = wb.Linear(0.2, 1.0, 200)
    inspector = BufferInspector(run)
    run.set(gamma=0.5)
    run.buffer.alpha = 0.9
    run.train(100, progress=False)
    assert inspector.state["options"] == pytest.approx({"n_step": 2, "gamma": 0.5, "alpha": 0.9, "beta": 0.6})
    probabilities = run.buffer.probabilities()
    assert unpack_floats(inspector.state["profile"]["weight"])[-1] == pytest.approx(
        (probabilities.min() / probabilities.max()) ** 0.6
    )
    click(inspector, "preview", beta=0.1)
    run.train(50, progress=False)
    assert (inspector.state["options"]["beta"], inspector.state["previewed"]) == (0.1, ["beta"])
    click(inspector, "reset_preview")
    assert inspector.state["options"]["beta"] == pytest.approx(0.8)


def test_inspector_shows_an_on_policy_runs_gamma():
    assert BufferInspector(create_small_run("ppo", gamma=0.7)).state["options"] == {"n_step": 1, "gamma": 0.7}


@pytest.mark.parametrize(("step_id", "last_id", "frames"), [(0, 2, ["12", "13"]), (2, 3, ["13", "14"])])
def test_inspector_shows_the_observation_that_the_target_bootstraps_from(step_id, last_id, frames):
    buffer = add_episode(add_episode(wb.ReplayBuffer(9, stack=2), range(10, 15), truncated=True), range(3))
    inspector = BufferInspector(buffer)
    inspector.select(step_id)
    step = inspector.state["step"]
    assert (step["last_id"], step["stacks"][1]) == (last_id, {"name": "next_obs", "frames": frames})


def test_inspector_reloads_priorities_and_steps_at_the_next_click():
    buffer = add_episode(wb.PrioritizedReplayBuffer(4, alpha=1, epsilon=0), range(4))
    inspector = BufferInspector(buffer)
    for priorities, expected in [([1, 1, 8], 0.8), ([8, 1, 1], 0.1), ([0, 0, 0], 1 / 3)]:
        buffer.update_priorities([0, 1, 2], priorities)
        click(inspector, "select", step_id=2)
        assert get_field(inspector, "probability") == pytest.approx(expected, abs=1e-4)
        assert unpack_floats(inspector.state["means"]["priority"])[:3] == priorities
    add_episode(buffer, range(3))
    click(inspector, "select", step_id=99_999)
    assert (inspector.state["step"]["id"], inspector.state["added"], get_field(inspector, "probability")) == (4, 5, 0.5)


def test_rejected_preview_changes_nothing():
    inspector = BufferInspector(add_episode(wb.ReplayBuffer(9), range(5)))
    click(inspector, "preview", n_step=2, gamma=7)
    assert "gamma" in inspector.problem and inspector.options == {"n_step": 3, "gamma": 0.99}


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (["arrowleft", "arrowright"], [4, 2]),
        (["arrowright", "arrowleft"], [0, 2]),
        (["arrowleft", "arrowup", "arrowright"], [4, 4]),
        (["arrowup", "arrowdown", "arrowleft", "x"], [0, 0]),
    ],
)
def test_last_pressed_key_takes_precedence_on_each_axis(held, expected):
    assert Keymap(spaces.Box(0, 4, (2,)), None).get_action(held).tolist() == [expected]


def test_kept_episodes_are_removed_and_restored_by_a_stable_index():
    recorder = Recorder("workbench/Catch-v0")
    for keys in (["arrowleft"], [], ["arrowright"]):
        recorder.press(keys)
        recorder.keep()
    for _ in range(2):
        click(recorder, "remove_episode", index=0)
    assert (recorder.demos.actions.tolist(), recorder.state["removed"], len(recorder.state["kept"])) == ([1, 2], [0], 2)
    click(recorder, "remove_episode", index=1)
    click(recorder, "restore_episode", index=0)
    assert recorder.demos.actions.tolist() == [0, 2]
    with pytest.raises(IndexError, match="3 listed episodes"):
        recorder.remove_episode(3)


def test_browser_keeps_the_step_across_episodes_and_labels_actions_as_the_env_does():
    long, short = (wb.record(UniformFrames([0] * size, action_start=5), lambda obs: 6, 1) for size in (6, 2))
    browser, steps = DemonstrationBrowser(long + short + long), []
    for _ in range(3):
        click(browser, "move_step", offset=1)
    for episode in range(3):
        click(browser, "show", episode=episode)
        steps.append(browser.state["step"])
    assert steps == [3, 1, 3]
    assert browser.state["histograms"] == [{"title": "choice", "centres": [5, 6], "shares": [[0, 1]]}]


def test_browser_flags_a_placeholder_final_observation():
    demos = wb.record(UniformFrames, lambda obs: 0, 2)
    browser = DemonstrationBrowser(dataclasses.replace(demos, final_observation_missing=[False, True]))
    for episode, step, expected in [(0, 1, False), (1, 0, False), (1, 1, True)]:
        browser.show(episode, step)
        assert ("not in the file" in dict(browser.state["facts"]).get("observation", "")) == expected


def test_player_marks_the_action_taken_rather_than_the_largest_value():
    reading = PolicyDiagnostic("search policy", ["0", "1"], np.array([[0.6, 0.4], [0.5, 0.5]]))
    episode = dataclasses.replace(create_small_run("dqn").watch(max_steps=2), actions=[1, 0], readings=[reading])
    assert EpisodePlayer(episode).state["readings"][0]["chosen"] == [1, 0]


def test_hindsight_explorer_stays_on_its_episode_and_step_as_the_buffer_wraps():
    buffer = wb.ReplayBuffer(7)
    for achieved in ([0, 1, 2, 3], [10, 11], [20, 21, 22, 23]):
        add_episode(buffer, create_goal_observations(achieved), [-1, 0, 0], truncated=True)
    explorer = HindsightExplorer(buffer, wb.Hindsight(compute_sparse_reward, is_goal_reached, k=np.inf))
    click(explorer, "show", step=2)
    for episode in (1, 2):
        click(explorer, "show", episode=episode)
    state = explorer.state
    assert (state["mean_rewards"][0], state["exact_k"]) == (pytest.approx(-3 / 7), "inf")
    add_episode(buffer, create_goal_observations([30, 31, 32, 33]), truncated=True)
    click(explorer, "show", strategy="final")
    assert (explorer.story.achieved[0, 0], explorer.state["episode"], explorer.state["step"]) == (20, 1, 2)
