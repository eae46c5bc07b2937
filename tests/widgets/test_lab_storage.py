import asyncio
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.toys import assert_runs_equal
from workbench.widgets import lab_store
from workbench.widgets.lab_summary import read_summary, write_summary

DIRECTORY = Path("runs/lab")


def run_in_event_loop(test):
    @functools.wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run_test


def create_lab(*args, **kwargs):
    lab = wb.Lab(*args, **kwargs)
    for name, text in {"hidden": "8", "warmup_steps": "20", "capacity": "2000", "batch_size": "4"}.items():
        lab.edit(name, text)
    return lab


def create_lab_in_new_kernel():
    """The existing Labs are not closed and save nothing more, as after a kill."""
    lab_store._stores.clear()
    return create_lab()


def get_rows(lab, *keys):
    lab.refresh()
    return [tuple(row[key] for key in keys) for row in lab.state["runs"]]


async def wait_until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0)


async def start_and_pause(lab, steps, pause_step):
    session = lab.start(steps)
    session.run.advance(pause_step, lambda: True)
    session.pause()
    await wait_until(lambda: session.state == "paused")
    return session


@run_in_event_loop
async def test_stored_runs_are_listed_without_loading_and_continue_exactly(monkeypatch):
    first_lab = create_lab()
    assert not Path("runs").exists()
    await first_lab.start(60)
    first_lab.runs[0].set(lr=0.01)
    await first_lab.train_more(40)
    expected_rows = get_rows(first_lab, "name", "status", "steps", "x", "y")

    with monkeypatch.context() as patch:
        patch.setattr(lab_store, "load", None)
        lab = create_lab_in_new_kernel()
        assert get_rows(lab, "name", "status", "steps", "x", "y") == expected_rows
        assert lab.code() == first_lab.code()
        assert np.array_equal(lab.figure().axes[0].lines[0].get_ydata(), first_lab.runs[0].history.episodes["return"])
    await lab.train_more(50)
    exec(lab.code(), namespace := {})
    assert namespace["run"].steps == wb.load(DIRECTORY / "1").steps == 150
    assert_runs_equal(namespace["run"], lab.runs[0])


@run_in_event_loop
async def test_running_run_is_saved_periodically(monkeypatch):
    monkeypatch.setattr(lab_store, "_MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(lab_store, "_TRAIN_TO_SAVE_TIME_RATIO", 0)
    session = create_lab().start(10**6)
    assert get_rows(create_lab_in_new_kernel(), "status", "steps", "target") == [("saved", 0, 10**6)]
    await wait_until(lambda: session.run.steps > 100)
    lab = create_lab_in_new_kernel()
    assert get_rows(lab, "status", "steps", "target") == [("saved", session.run.steps, 10**6)]
    assert_runs_equal(lab.runs[0], session.run)


@pytest.mark.parametrize("event", ["none", "kill", "close"])
@run_in_event_loop
async def test_train_more_adds_to_target_of_paused_run(event):
    lab = create_lab()
    await start_and_pause(lab, 200, 40)
    if event == "close":
        lab.close()
    if event != "none":
        lab = create_lab_in_new_kernel()
    assert get_rows(lab, "steps", "target") == [(40, 200)]
    await lab.train_more(10)
    assert get_rows(lab, "status", "steps", "target") == [("finished", 210, None)]


@run_in_event_loop
async def test_resume_trains_to_target_and_stop_discards_it():
    lab = create_lab()
    await start_and_pause(lab, 80, 40)
    session = await start_and_pause(lab, 10**6, 40)
    session.stop()
    await session
    lab = create_lab_in_new_kernel()
    await lab.resume(1)
    lab.select(2)
    await lab.train_more(10)
    assert get_rows(lab, "steps") == [(80,), (50,)]


@run_in_event_loop
async def test_labs_on_one_directory_share_their_runs():
    first_lab = create_lab()
    session = first_lab.start(60)
    second_lab = wb.Lab("ppo", output_directory=DIRECTORY.resolve())
    assert second_lab.runs == [session.run]
    assert wb.Lab(output_directory="other").runs == []
    first_lab.close()
    await session
    assert [(row["status"], row["steps"]) for row in second_lab.state["runs"]] == [("finished", 60)]


@run_in_event_loop
async def test_remove_can_be_undone_and_numbers_are_not_reused():
    lab = create_lab()
    session = await start_and_pause(lab, 80, 40)
    lab.remove(1)
    assert (session.state, lab.runs, lab._detail.children) == ("interrupted", [], ())
    with pytest.raises(ValueError, match="There is no run 1"):
        lab.remove(1)
    other_lab = create_lab_in_new_kernel()
    await other_lab.start(10)
    assert (get_rows(other_lab, "number"), other_lab.state["skipped"]) == ([(2,)], [])
    lab.undo_remove()
    await lab.resume(1)
    assert get_rows(create_lab_in_new_kernel(), "number", "steps") == [(1, 80), (2, 10)]


@run_in_event_loop
async def test_two_kernels_that_train_one_run_keep_both_results():
    first_lab = create_lab()
    session = await start_and_pause(first_lab, 100, 40)
    second_lab = create_lab_in_new_kernel()
    await second_lab.train_more(50)
    session.resume()
    await session
    assert get_rows(first_lab, "number", "steps") == [(2, 100)]
    assert "this copy is run 2" in first_lab.state["runs"][0]["message"]
    assert [run.steps for run in create_lab_in_new_kernel().runs] == [150, 100]


@run_in_event_loop
async def test_idle_run_continues_from_progress_of_another_kernel():
    first_lab = create_lab()
    await first_lab.start(30)
    await create_lab_in_new_kernel().train_more(30)
    await first_lab.train_more(5)
    assert get_rows(create_lab_in_new_kernel(), "number", "steps") == [(1, 65)]
    assert first_lab._detail.children[0].state["steps"] == 65


@run_in_event_loop
async def test_corrupt_and_unrelated_directories_are_reported_and_left_unchanged():
    await create_lab().start(30)
    for name in ("2", "3", "4", "5", "copy"):
        shutil.copytree(DIRECTORY / "1", DIRECTORY / name)
    checkpoint = (DIRECTORY / "1/run.checkpoint").read_bytes()
    (DIRECTORY / "2/run.checkpoint").write_bytes(checkpoint[:-10])
    (DIRECTORY / "3/lab.summary").write_text("{}")
    summary, curves = read_summary(DIRECTORY / "4")
    write_summary(DIRECTORY / "4", summary.model_copy(update={"settings": {"seed=print()": "1"}}), curves)
    (DIRECTORY / "5/run.checkpoint").write_bytes(checkpoint[:-1] + bytes([checkpoint[-1] ^ 1]))
    (DIRECTORY / "6").write_text("a file")
    expected_files = {path: path.read_bytes() for path in DIRECTORY.rglob("*") if path.is_file()}

    lab = create_lab_in_new_kernel()
    assert [Path(text.split(": ")[0]).name for text in lab.state["skipped"]] == ["2", "3", "4", "copy"]
    with pytest.raises(wb.FileFormatError, match="checksum"):
        lab.select(5)
    await lab.start(10)
    assert [run.steps for run in lab.runs] == [30, 10]
    assert get_rows(lab, "number") == [(1,), (5,), (7,)]
    assert "checksum" in lab.state["runs"][1]["message"]
    assert {path: path.read_bytes() for path in expected_files} == expected_files


@run_in_event_loop
async def test_stored_env_id_imports_no_module_until_user_enters_it():
    env = "gymnasium.envs:CartPole-v1"
    await create_lab("dqn", env).start(30)
    lab = create_lab_in_new_kernel()
    with pytest.raises(ValueError, match="imports a module"):
        lab.select(1)
    lab.choose("dqn", env)
    await lab.train_more(10)
    assert lab.runs[0].steps == 40


@run_in_event_loop
async def test_failed_save_is_shown_and_retried(monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    lab = create_lab()
    session = lab.start(30)
    with monkeypatch.context() as patch:
        patch.setattr(wb.Run, "save", raise_disk_full)
        await session
    assert get_rows(lab, "status", "message") == [("finished", "Not saved: OSError: No space left on device")]
    lab.close()
    assert get_rows(create_lab_in_new_kernel(), "steps", "message") == [(30, "")]


@run_in_event_loop
async def test_unusable_output_directory_is_rejected():
    Path("file").touch()
    with pytest.raises(NotADirectoryError, match="output_directory='file' is a file"):
        wb.Lab(output_directory="file")
    lab = create_lab(output_directory="file/lab")
    with pytest.raises(OSError, match="Cannot save runs in output_directory="):
        lab.start(10)
    assert lab.runs == []


@run_in_event_loop
async def test_episode_view_shows_current_agent_with_its_run_and_step():
    lab = create_lab()
    await lab.start(10)
    lab.open_view("Episode")
    old_values = lab._detail.children[0].episode.readings[0].values
    await lab.train_more(90)
    (player,) = lab._detail.children
    assert player.state["title"] == "run 1, DQN on CartPole-v1, at step 100"
    assert np.array_equal(player.episode.readings[0].values, lab.runs[0].watch().readings[0].values)
    assert not np.array_equal(player.episode.readings[0].values[0], old_values[0])


def test_version_1_summary_loads(tmp_path):
    shutil.copy(Path(__file__).with_name("version-1.summary"), tmp_path / "lab.summary")
    summary, curves = read_summary(tmp_path)
    assert (summary.status, summary.steps, curves["return"][1].tolist()) == ("paused", 40, [12, 20])
    assert summary.format_code().endswith("hidden=(8,))\nrun.train(30)\nrun.set(lr=0.01)\nrun.train(70)\n")
