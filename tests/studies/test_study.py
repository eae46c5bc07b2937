"""What a study reports and exports, for runs with given scores."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workbench as wb
from workbench.cli import main
from workbench.studies.jobs import Job
from workbench.studies.study import Trial

FAILED, WAITING = "failed", "waiting"


def create_history(*returns):
    history = wb.History()
    for step, value in enumerate(returns):
        history.tables["episodes"].append(step, {"return": value, "length": 1})
    return history


def create_study(rows, score="return"):
    """`rows` has the final score or the status of each run, by variant and env. Every run starts at a score of 0."""
    job, trials = Job("dqn", None, None, {}, (0, 10), 1, score, 0, True), []
    for index, row in enumerate(rows.values()):
        for env, results in row.items():
            for seed, result in enumerate(results):
                trials.append(trial := Trial(index, env, seed, job, Path(), result))
                if result not in (FAILED, WAITING):
                    trial.status, trial.scores, trial.history = "finished", (0, result), create_history(result)
    study = wb.Study([{"variant": name} for name in rows], trials)
    study.over = True
    return study


def get_overview_curve(study, row_index):
    return np.frombuffer(wb.widgets.StudyOverview(study).state["settings"][row_index]["y"], "<f4").tolist()


def test_failed_runs_are_counted_in_every_view():
    study = create_study({"steady": {"a": [0, 4, 4, 8]}, "fragile": {"a": [FAILED, FAILED, FAILED, 12]}})
    table = study.table()
    assert table.iqm.tolist() == [4, 0]
    assert table.p_better[1] == 0.25  # a failure loses even to the score of 0
    assert study.table(baseline=1).p_better[0] == 0.75
    assert study.table(scale={"a": (12, 0)}).iqm[1] == 0  # where lower is better, 12 is the worst score
    assert study.plot().subfigs[0].axes[0].lines[1].get_ydata().tolist() == [0, 0]
    assert get_overview_curve(study, 1) == [0, 3]


def test_several_envs_are_normalized_unless_they_share_a_scale():
    rows = {"first": {"small": [1], "large": [900]}, "second": {"small": [0.5], "large": [1000]}}
    study = create_study(rows)
    assert study.table().iqm.tolist() == [0.95, 0.75]
    assert get_overview_curve(study, 1) == [0, 0.75]
    assert "normalised score" in study.plot().subfigs[0].axes[0].get_title("left")
    assert study.table(scale={"small": (0, 2), "large": (0, 1000)}).iqm.tolist() == [0.7, 0.625]
    assert create_study({"only": {"a": [0.5], "b": [0.25]}}, "success").table().iqm[0] == 0.375


def test_interrupted_study_reports_progress_and_how_to_resume():
    study = create_study({"first": {"a": [1, WAITING]}, "second": {"a": [WAITING, WAITING]}})
    texts = [repr(study), study.table().progress[0], study.plot().get_suptitle()]
    texts.append(wb.widgets.StudyOverview(study).state["interruption"])
    assert all("1 of 4 finished; run the sweep again to continue" in text for text in texts)
    finished = create_study({"first": {"a": [1, FAILED]}})
    assert "finished" not in repr(finished) + finished.plot().get_suptitle() and "progress" not in finished.table()


def read_returns(directory):
    return [event.value for event in EventAccumulator(str(directory)).Reload().Scalars("episodes/return")]


def test_tensorboard_names_fit_the_file_system_and_stay_distinct(tmp_path):
    create_study({"学习率" * 50: {"环境" * 50 + " #1": [1], "环境" * 50 + " #2": [2]}}).to_tensorboard(tmp_path)
    assert [read_returns(directory) for directory in sorted(tmp_path.iterdir())] == [[1], [2]]


@pytest.mark.parametrize(
    ("method", "read"),
    [("to_csv", lambda path: pd.read_csv(path / "episodes.csv")["return"].tolist()), ("to_tensorboard", read_returns)],
)
def test_export_replaces_only_an_earlier_export_of_the_same_run(tmp_path, method, read):
    for returns in [(1,), (1, 2)]:
        getattr(create_history(*returns), method)(tmp_path)
    for returns in [(1,), (3, 4, 5)]:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            getattr(create_history(*returns), method)(tmp_path)
    assert read(tmp_path) == [1, 2]
    getattr(create_history(3), method)(tmp_path, overwrite=True)
    assert read(tmp_path) == [3]


def test_studys_csv_files_may_be_extended_but_not_replaced(tmp_path):
    create_study({"first": {"a": [1]}, "second": {"a": [2]}}).to_csv(tmp_path)
    create_study({"first": {"a": [1, 3]}, "second": {"a": [2, 4]}}).to_csv(tmp_path)
    with pytest.raises(FileExistsError):
        create_study({"first": {"a": [7]}}).to_csv(tmp_path)
    assert pd.read_csv(tmp_path / "table.csv").iqm.tolist() == [2, 3]


def test_unrelated_csv_file_is_not_replaced(tmp_path, capsys):
    (tmp_path / "table.csv").write_text("name\nmine\n")
    with pytest.raises(FileExistsError, match=r"table\.csv"):
        create_study({"first": {"a": [1]}}).to_csv(tmp_path)
    assert main(["sweep", "dqn", "CartPole-v1", "--steps", "9", "--folder", str(tmp_path)]) != 0
    assert "table.csv" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table.csv": "name\nmine\n"}
