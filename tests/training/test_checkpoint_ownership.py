"""A save replaces only an earlier state of the same run."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench as wb
from tests.toys import create_small_run


def train(run, steps):
    run.train(steps, progress=False)
    return run


def test_save_rejects_another_runs_directory_unless_overwrite(tmp_path):
    train(create_small_run("dqn"), 40).save(tmp_path)
    with pytest.raises(FileExistsError, match=r"another run \(DQN on CartPole-v1, step 40\).*overwrite=True"):
        train(create_small_run("dqn"), 60).save(tmp_path)
    assert wb.load(tmp_path).steps == 40
    create_small_run("sac").save(tmp_path, overwrite=True)
    assert (wb.load(tmp_path).name, os.listdir(tmp_path)) == ("SAC on Pendulum-v1", ["run.checkpoint"])


@pytest.mark.parametrize("copy_steps", [0, 20, 200])
def test_loaded_copy_cannot_replace_later_save_of_original(tmp_path, copy_steps):
    (original := train(create_small_run("dqn"), 40)).save(tmp_path)
    copy = wb.load(tmp_path)
    train(original, 60).save(tmp_path)
    with pytest.raises(FileExistsError, match="later or diverged save"):
        train(copy, copy_steps).save(tmp_path)
    assert wb.load(tmp_path).steps == 100


def test_original_cannot_replace_save_of_loaded_copy(tmp_path):
    (original := train(create_small_run("dqn"), 40)).save(tmp_path)
    train(wb.load(tmp_path), 20).save(tmp_path)
    with pytest.raises(FileExistsError, match="later or diverged save"):
        train(original, 100).save(tmp_path)


def test_restored_run_replaces_ancestors_but_not_descendants(tmp_path):
    run = create_small_run("dqn")
    for name in "abc":
        train(run, 20).save(tmp_path / name)
    run.restore(tmp_path / "b")
    train(run, 2).save(tmp_path / "a")
    run.save(tmp_path / "b")
    with pytest.raises(FileExistsError):
        run.save(tmp_path / "c")
    assert [wb.load(tmp_path / name).steps for name in "abc"] == [42, 42, 60]


def test_exactly_one_concurrent_writer_succeeds(tmp_path):
    create_small_run("dqn").save(tmp_path)
    copies = [train(wb.load(tmp_path), 2 + 2 * index) for index in range(4)]

    def save_repeatedly(run):
        try:
            for _ in range(10):
                run.save(tmp_path)
        except FileExistsError:
            return None
        return run.steps

    with ThreadPoolExecutor(4) as pool:
        winners = [steps for steps in pool.map(save_repeatedly, copies) if steps]
    assert winners == [wb.load(tmp_path).steps]
    assert os.listdir(tmp_path) == ["run.checkpoint"]


def test_file_of_another_kind_is_not_replaced(tmp_path):
    (run := train(create_small_run("dqn"), 40)).save(tmp_path)
    with pytest.raises(FileExistsError, match="is a saved run"):
        run.buffer.save(tmp_path / "run.checkpoint")
    assert wb.load(tmp_path).steps == 40
