import asyncio
import threading

import numpy as np
import pytest

import workbench as wb
from tests.toys import (
    add_episode,
    assert_runs_equal,
    compute_sparse_reward,
    create_goal_observations,
    create_small_run,
    is_goal_reached,
)
from workbench.widgets import BufferInspector, Dashboard, EpisodePlayer, HindsightExplorer


def unpack_floats(data):
    return np.frombuffer(data, "<f4").tolist()


def click(widget, action, **arguments):
    widget._handle_custom_msg({"action": action, "arguments": arguments}, [])


def test_attaching_widgets_leaves_a_seeded_result_unchanged():
    def train(has_widgets):
        run = create_small_run("sac", "workbench/Maze-v0", hindsight=True, prioritized=True)
        run.train(60, progress=False)
        if has_widgets:
            widgets = Dashboard(run), BufferInspector(run), HindsightExplorer(run), EpisodePlayer(run.watch())
            click(widgets[1], "preview", alpha=1)
            click(widgets[2], "show", strategy="final", k=9)
            assert all(widget.create_snapshot()["image/png"] and not widget.problem for widget in widgets)
        run.train(60, progress=False)
        if has_widgets:
            assert widgets[0].state["steps"] == widgets[1].state["added"] == 120
        return run

    assert_runs_equal(train(True), train(False))


def test_dashboard_shows_the_history_and_changes_the_run():
    run = create_small_run("dqn")
    dashboard = Dashboard(run)
    run.train(100, progress=False)
    click(dashboard, "change", name="lr", value=0.01)
    state, episodes = dashboard.state, run.history.episodes
    assert unpack_floats(state["curves"][0]["x"]) == episodes.step.tolist()
    assert unpack_floats(state["curves"][0]["y"]) == episodes["return"].tolist()
    assert (run.agent.lr, state["marks"], state["status"]) == (0.01, [{"x": 100, "label": "lr → 0.01"}], "finished")
    assert repr(dashboard) == "Dashboard(DQN on CartPole-v1)"


def test_dashboard_reloads_the_history_after_a_restore(tmp_path):
    run = create_small_run("dqn")
    run.train(60, progress=False)
    run.save(tmp_path)
    dashboard = Dashboard(run)
    run.train(200, progress=False)
    run.restore(tmp_path)
    run.train(40, progress=False)
    assert unpack_floats(dashboard.state["curves"][0]["x"]) == run.history.episodes.step.tolist()


def test_widget_without_views_is_not_refreshed():
    run = create_small_run("dqn")
    inspector = BufferInspector(run)
    for change, added in [(1, 10), (-1, 10), (1, 30)]:
        inspector._handle_custom_msg({"views": change}, [])
        run.train(10, progress=False)
        assert inspector.state["added"] == added


@pytest.mark.parametrize(
    ("action", "arguments", "message"),
    [("change", {"name": "gamma", "value": 5}, "gamma=5"), ("pause", {}, "not training"), ("close", {}, "no action")],
)
def test_failed_action_shows_its_error(action, arguments, message):
    dashboard = Dashboard(create_small_run("dqn"))
    click(dashboard, action, **arguments)
    assert message in dashboard.problem


def test_action_from_another_thread_is_deferred_to_the_main_thread():
    async def send_from_thread():
        inspector = BufferInspector(add_episode(wb.ReplayBuffer(9), range(5)))
        thread = threading.Thread(target=lambda: click(inspector, "select", step_id=1))
        thread.start()
        thread.join()
        assert inspector.selected is None
        await asyncio.sleep(0)
        assert inspector.selected == 1

    asyncio.run(send_from_thread())


def test_inspector_shows_the_ring_and_a_step():
    buffer = add_episode(wb.PrioritizedReplayBuffer(4, 1, 1, stack=2, epsilon=0), range(4), [1, 2, 4], terminated=True)
    add_episode(buffer, [7, 8, 9], [8, 16]).update_priorities([2, 3, 4], [1, 2, 5])
    inspector = BufferInspector(buffer)
    click(inspector, "select_slot", slot=1)
    click(inspector, "preview", gamma=0.5)
    state, step = inspector.state, inspector.state["step"]
    assert (unpack_floats(state["means"]["reward"]), unpack_floats(state["means"]["age"])) == (
        [16, 2, 4, 8],
        [0, 3, 2, 1],
    )
    assert unpack_floats(state["ends"]) == [0, 0, 1, 0]
    assert (step["id"], step["sampleable"], step["target"]) == (1, False, {"reward": 4, "discount": 0})
    assert [(neighbour["id"], neighbour["window"], neighbour["ended"]) for neighbour in step["nearby"]] == [
        (1, True, False),
        (2, True, True),
    ]
    assert unpack_floats(state["profile"]["chance"]) == [3 / 8, 6 / 8, 15 / 8]
    assert unpack_floats(state["profile"]["weight"]) == pytest.approx([1, 0.5, 0.2])
    click(inspector, "select", step_id=4)
    assert inspector.state["step"]["stacks"][1] == {"name": "next_obs", "frames": ["8", "9"]}
    assert ["probability", "0.625"] in inspector.state["step"]["fields"]


@pytest.mark.parametrize("buffer_class", [wb.ReplayBuffer, wb.PrioritizedReplayBuffer])
def test_empty_buffer_and_an_untrained_run_can_be_shown(buffer_class):
    inspector = BufferInspector(buffer_class(10))
    assert (inspector.state["size"], inspector.state["step"]) == (0, None)
    assert inspector.create_snapshot()["image/png"] != Dashboard(create_small_run("ppo")).create_snapshot()["image/png"]


def test_inspector_shows_a_game_target_from_the_moving_players_perspective():
    run = create_small_run("alphazero", "tic-tac-toe")
    run.train(100, progress=False)
    steps, inspector = run.buffer[:], BufferInspector(run.buffer)
    click(inspector, "select", step_id=int(run.buffer.neighbours(steps.id[steps.reward == 1][0], -1)))
    click(inspector, "preview", gamma=1)
    assert inspector.state["step"]["target"] == {"reward": -1, "discount": 0}


def test_ring_of_a_mostly_empty_buffer_shows_its_first_slots():
    buffer, obs = wb.ReplayBuffer(10_000), np.arange(1500)
    shown = []
    for _ in range(2):
        buffer.extend({"obs": obs, "action": obs, "reward": obs == 0, "next_obs": obs + 1, "terminated": obs < 0})
        state = BufferInspector(buffer).state
        shown.append((state["edges"][-1], np.isfinite(unpack_floats(state["means"]["reward"])).sum()))
    assert shown == [(2000, 270), (10_000, 108)]


def test_inspector_state_stays_small_at_a_million_steps():
    buffer, obs = wb.PrioritizedReplayBuffer(10**6), np.arange(10**6)
    buffer.extend({"obs": obs, "action": obs, "reward": obs == 123_456, "next_obs": obs + 1, "terminated": obs < 0})
    state = BufferInspector(buffer).state
    assert len(repr(state)) < 50_000
    assert np.flatnonzero(unpack_floats(state["means"]["reward"])).tolist() == [44]


def test_explorer_shows_the_rewards_of_each_goal():
    buffer = add_episode(wb.ReplayBuffer(9, stack=2), create_goal_observations([0, 1, 2, 3]), [-1] * 3, truncated=True)
    explorer = HindsightExplorer(buffer, wb.Hindsight(compute_sparse_reward, is_goal_reached))
    click(explorer, "show", step=1, k=12)
    story = explorer.story
    assert (set(story.goals[1:, 0]), story.goals[0, 0], story.rewards[0].tolist()) == ({2, 3}, 99, [-1] * 3)
    assert np.array_equal(story.rewards[1:] == 0, story.goals[1:] == [1, 2, 3])
    assert np.array_equal(story.terminated, story.rewards == 0)
    click(explorer, "show", strategy="final", k=2)
    assert explorer.story.sources.tolist() == [2, 2]
    click(explorer, "show", k=0)
    assert (explorer.state["labels"], explorer.state["mean_rewards"]) == (["real goal"], [-1, -1])
