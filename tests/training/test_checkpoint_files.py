"""What can go wrong between a run and its file."""

import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run, flatten_weights
from workbench.algorithms import model_free_presets
from workbench.core.array_files import ArrayFile, write_arrays

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and resource limits")
VERSION_1 = Path(__file__).with_name("version-1.checkpoint")


def create_run(steps=41):
    """What version-1.checkpoint holds. That file may not change: it has to open in every later release."""
    settings = {"lr": wb.Linear(3e-3, 2e-4, 15_000), "gamma": 0.98, "target_every": 10, "warmup_steps": 30}
    run = create_small_run(
        "dqn", hidden=(4,), batch_size=4, capacity=32, stack=2, prioritized=True, n_envs=2, **settings
    )
    run.train(steps, progress=False)
    return run


@pytest.fixture
def directory(tmp_path):
    create_run().save(tmp_path / "run")
    return tmp_path / "run"


def test_older_run_keeps_its_settings_under_newer_presets(monkeypatch):
    monkeypatch.setitem(model_free_presets.DQN["default"], "persistence", 25)
    with pytest.warns(UserWarning, match="saved with workbench"):
        loaded = wb.load(VERSION_1)
        (rebuilt := create_run(0)).restore(VERSION_1)
    assert [(run.agent.persistence, run.settings.persistence) for run in (loaded, rebuilt)] == [(1, 1)] * 2


def test_restore_error_names_the_matching_settings():
    with pytest.raises(ValueError, match="Unlike this one") as caught:
        wb.experiment("dqn", "CartPole-v1").restore(VERSION_1)
    run = eval(f"wb.experiment('dqn', 'CartPole-v1', {str(caught.value).partition('it has ')[2][:-1]})")
    with pytest.warns(UserWarning, match="saved with workbench"):
        run.restore(VERSION_1)
    assert run.steps == 42


def run_in_subprocess(function, *arguments):
    script = f"import sys; from tests.training.test_checkpoint_files import *; {function.__name__}(*sys.argv[1:])"
    return subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=Path(__file__).parents[2], text=True)


def kill_while_saving(directory):
    """Prints how many of 100 kills left a half-written draft."""
    runs, rng, partial_write_count = (
        {run.steps: run for run in (create_run(40), create_run(400))},
        np.random.default_rng(0),
        0,
    )
    start_time = time.perf_counter()
    for run in runs.values():
        run.save(directory, overwrite=True)
    seconds = time.perf_counter() - start_time
    for _ in range(100):
        reader, writer = os.pipe()
        if (child_pid := os.fork()) == 0:
            try:
                while True:
                    for run in runs.values():
                        run.save(directory, overwrite=True)
                        os.write(writer, b".")
            finally:
                os._exit(1)
        os.close(writer)
        os.read(reader, 1)
        time.sleep(rng.uniform(0, seconds))
        os.kill(child_pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL
        os.close(reader)
        partial_write_count += len(os.listdir(directory)) > 1
        loaded = wb.load(directory)
        assert_runs_equal(loaded, runs[loaded.steps])
    print(partial_write_count)


@posix
def test_100_kills_leave_the_last_checkpoint_intact(directory):
    assert int(run_in_subprocess(kill_while_saving, directory)) > 0
    create_run().save(directory, overwrite=True)
    assert os.listdir(directory) == ["run.checkpoint"]


@posix
def test_full_disk_leaves_the_last_checkpoint_intact(directory):
    import resource

    later, limits = create_run(100), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="could not be written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            later.save(directory, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(directory) == ["run.checkpoint"]
    assert_runs_equal(wb.load(directory), create_run())


@pytest.mark.parametrize("name", ["thesis.tex", "run.checkpoint"])
def test_unrelated_paths_are_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        create_run(0).save(tmp_path)
    with pytest.raises(NotADirectoryError):
        create_run(0).save(tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_extra_files_in_a_checkpoint_directory_are_preserved(directory):
    (directory / "notes.txt").write_text("mine")
    create_run(60).save(directory, overwrite=True)
    assert ((directory / "notes.txt").read_text(), wb.load(directory).steps) == ("mine", 60)


def test_corruption_is_detected(directory):
    content = (file := directory / "run.checkpoint").read_bytes()
    for offset in range(len(content) - 1, len(content) // 2, -97):
        file.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with pytest.raises(wb.FileFormatError, match="corrupt"):
            wb.load(directory)
    file.write_bytes(content[:-1])
    with pytest.raises(wb.FileFormatError, match="truncated"):
        wb.load(directory)


def test_pickle_is_rejected_without_execution(directory):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(directory / "ran"),)

    (directory / "run.checkpoint").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(wb.FileFormatError, match="not a saved run"):
        wb.load(directory)
    assert not (directory / "ran").exists()


@pytest.mark.parametrize(
    ("version", "old", "new", "message"),
    [
        (3, "", "", "version 3.*Upgrade"),
        (2, '"CartPole-v1"', '"trap:CartPole-v1"', r"env=\.\.\."),
        (2, '"record": "Linear"', '"record": "Popen"', "cannot be read.*Popen"),
        (2, '"dtype": "<f4"', '"dtype": "O"', "not a type of number"),
        (2, '["hidden", {"tuple": [4]}]', '["hidden", {"tuple": [99999, 99999]}]', "larger network"),
        (2, '["n_envs", 2]', '["n_envs", 1000000000]', "larger run"),
    ],
)
def test_file_cannot_reference_code_or_cause_large_allocations(directory, monkeypatch, version, old, new, message):
    (directory / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(directory)
    file = ArrayFile(directory / "run.checkpoint", "run", 2)
    arrays = {name: file.read(name) for name in file.names}
    arrays["tree"] = np.frombuffer(arrays["tree"].tobytes().replace(old.encode(), new.encode()), np.uint8)
    write_arrays(directory / "run.checkpoint", "run", version, file.header, arrays)
    with pytest.raises(ValueError, match=message):
        wb.load(directory)


@pytest.mark.filterwarnings("ignore:The run was saved with")
def test_version_1_loads_and_resumes():
    """Another CPU rounds differently, so this is the one comparison that is not bit for bit."""
    run, expected = wb.load(VERSION_1), create_run(80)
    assert (run.steps, run.counted_steps) == (42, 41)
    run.train(39, progress=False)
    assert run.history.episodes.equals(expected.history.episodes)
    assert torch.allclose(flatten_weights(run), flatten_weights(expected), atol=1e-5)
    assert ArrayFile(VERSION_1, "run", 1).header["versions"]["workbench"] == "0.1.0"
