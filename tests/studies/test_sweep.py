import importlib
import os
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import pandas as pd
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workbench as wb
from tests.studies.pools import InProcessPool
from tests.studies.test_dependencies import ENV_SOURCE, OPTIONS
from tests.toys import assert_runs_equal
from workbench.core import display
from workbench.core.fingerprint import fingerprint
from workbench.studies import jobs, sweeping

SMALL = {"hidden": (16,), "batch_size": 16, "warmup_steps": 20, "capacity": 1000}
QUICK = {"steps": 200, "evaluations": 4, "episodes": 2, "workers": 2, "progress": False, **SMALL}

# As in a notebook: no worker can import any of this.
CELL = """
import os, signal
import gymnasium as gym
import workbench as wb

SCALE = 2

class Pole(gym.envs.classic_control.CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.gravity = 5.0

def scaled(agent, batch):
    loss, metrics = wb.dqn_loss(agent, batch)
    return SCALE * loss, metrics

def broken(agent, batch):
    raise ZeroDivisionError("<b>my bug</b>")

def crashing(agent, batch):
    os._exit(7)

def killed_once(agent, batch):
    with open(LOG, "a") as log:
        print(agent.env_step, file=log)
    if agent.env_step == 152 and not os.path.exists(LOG + ".killed"):
        open(LOG + ".killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return scaled(agent, batch)
"""


def run_cell(text=CELL, **more):
    import gymnasium.envs.classic_control  # noqa: F401

    exec(text, names := {"__name__": "__main__", **more})
    return names


@pytest.fixture(scope="module")
def notebook():
    names = run_cell()
    gym.register("Pole-v0", names["Pole"], max_episode_steps=100)
    yield names
    del gym.registry["Pole-v0"]


def sweep_losses(notebook, directory, names=("scaled", "broken"), **options):
    grid = {"loss": [wb.dqn_loss, *(notebook[name] for name in names)]}
    return wb.sweep("dqn", "Pole-v0", grid, folder=directory, **{"seeds": 3, **QUICK, **options})


@pytest.fixture(scope="module")
def study(notebook, tmp_path_factory):
    with pytest.warns(UserWarning, match="3 of 9 runs failed.*ZeroDivisionError: <b>my bug"):
        return sweep_losses(notebook, tmp_path_factory.mktemp("study"))


def test_worker_run_matches_an_in_process_run(notebook, study):
    run = wb.experiment("dqn", "Pole-v0", seed=2, loss=notebook["scaled"], **SMALL)
    run.train(200, progress=False)
    assert_runs_equal(study.load(5), run)
    assert study.runs.score[5] == run.evaluate(2, seed=2).mean


def test_table_has_a_row_for_each_setting_and_counts_the_failures(study):
    table, scores = study.table(), study.runs.score.to_numpy().reshape(3, 3)
    assert table[["loss", "runs", "failed"]].values.tolist() == [["dqn_loss", 3, 0], ["scaled", 3, 0], ["broken", 0, 3]]
    assert tuple(table.loc[1, ["iqm", "low", "high"]]) == wb.interquartile_mean(scores[1])
    assert tuple(table.loc[1, ["p_better", "p_low", "p_high"]]) == wb.probability_of_improvement(scores[1], scores[0])
    assert pd.isna(table.p_better[0]) and table.p_better[2] == 0
    assert study.table(scale={"Pole-v0": (10, 110)}).iqm[0] == pytest.approx((table.iqm[0] - 10) / 100)
    assert "in broken" in study.failures[0].error
    with pytest.raises(IndexError, match=r"no setting 'scaled'.*numbered 0 to 2"):
        study.table(baseline="scaled")


def test_figure_and_the_overview_show_the_table(study):
    curves, finals, _ = (axes for part in study.plot().subfigs for axes in part.axes)
    assert curves.lines[1].get_xdata().tolist() == [0, 50, 100, 150, 200]
    assert curves.lines[1].get_ydata()[-1] == study.table().iqm[1]
    assert finals.get_yticklabels()[2].get_text() == "loss=broken (3 failed)"
    state = wb.widgets.StudyOverview(study).state
    assert [run["score"] for run in state["settings"][1]["runs"]] == study.runs.score[3:6].tolist()


def test_csv_and_tensorboard_exports(study, tmp_path):
    study.to_csv(tmp_path)
    episodes = pd.read_csv(tmp_path / "episodes.csv").query("loss == 'scaled' and seed == 1")
    assert episodes["return"].tolist() == study.trials[4].history.episodes["return"].tolist()
    study.to_tensorboard(tmp_path)
    events = EventAccumulator(str(tmp_path / "1_loss=scaled_Pole-v0_seed=1")).Reload().Scalars("episodes/return")
    assert [(event.step, event.value) for event in events] == list(zip(episodes.step, episodes["return"], strict=True))


def test_csv_export_escapes_formulas(tmp_path):
    history = wb.History()
    history.tables["logs"].append(1, {"=1+1": -2.0})
    history.to_csv(tmp_path)
    assert (tmp_path / "logs.csv").read_text().split() == ["step,'=1+1", "1,-2.0"]


@pytest.fixture
def without_workers(monkeypatch):
    """A sweep then only finds out which of its runs are done."""
    monkeypatch.setattr(sweeping, "_run_pending_trials", lambda *_: [])


@pytest.mark.parametrize(
    ("edit", "options", "finished"),
    [
        (("", ""), {}, [3, 3]),
        (("SCALE = 2", "\n\n# moved\nSCALE = 2"), {"seeds": 4, "workers": 1}, [3, 3]),
        (("SCALE = 2", "SCALE = 3"), {}, [3, 0]),
        (("SCALE * loss", "loss / SCALE"), {}, [3, 0]),
        (("5.0", "6.0"), {}, [0, 0]),
        (("", ""), {"gamma": 0.5}, [0, 0]),
        (("", ""), {"steps": 204}, [0, 0]),
        (("", ""), {"episodes": 3}, [0, 0]),
    ],
)
def test_results_are_reused_only_for_the_same_settings_and_code(
    study, without_workers, monkeypatch, edit, options, finished
):
    names = run_cell(CELL.replace(*edit))
    monkeypatch.setitem(
        gym.registry, "Pole-v0", gym.envs.registration.EnvSpec("Pole-v0", names["Pole"], max_episode_steps=100)
    )
    assert (
        sweep_losses(names, study.trials[0].directory.parent, ["scaled"], **options).table().runs.tolist() == finished
    )


def test_fingerprint_is_the_same_in_another_process():
    value = (
        "[run_cell()['Pole'], run_cell()['scaled'], {'a', 'b', 'c'}, wb.Policy(*[gym.spaces.Discrete(2)] * 2, seed=0)]"
    )
    script = f"from tests.studies.test_sweep import *; print(fingerprint({value}))"
    actual = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert actual.strip() == fingerprint(eval(value))


def test_interrupted_sweep_resumes_from_its_checkpoints(study, tmp_path, monkeypatch):
    def interrupt_sweep(running_study):
        if not running_study.over and running_study.trials[0].steps >= 100:
            raise KeyboardInterrupt

    log = tmp_path / "log"
    Path(f"{log}.killed").touch()
    blocking_source = CELL.replace(
        "    return scaled(",
        "    while agent.env_step > 120 and not os.path.exists(LOG + '.go'): pass\n    return scaled(",
    )
    options = {
        **QUICK,
        "seeds": 1,
        "checkpoint_seconds": 0,
        "loss": run_cell(blocking_source, LOG=str(log))["killed_once"],
    }
    monkeypatch.setattr(
        display.hook, "show_sweep", lambda running_study: running_study.observers.append(interrupt_sweep)
    )
    with pytest.raises(KeyboardInterrupt, match="0 of 1 finished; run the sweep again to continue"):
        wb.sweep("dqn", "Pole-v0", folder=tmp_path, **options | {"progress": True})
    Path(f"{log}.go").touch()
    repeated = wb.sweep("dqn", "Pole-v0", folder=tmp_path, keep_runs=False, **options)
    assert repeated.trials[0].history.updates.equals(study.trials[3].history.updates)
    assert log.read_text().split().count("40") == 1
    assert [path.name for path in repeated.trials[0].directory.iterdir()] == [jobs.RESULT]


def test_repeated_worker_crash_is_reported_and_other_runs_finish(notebook, study, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "_MAX_WORKER_RETRIES", 1)
    with pytest.warns(UserWarning, match="1 of 2 runs failed.*exit code 7"):
        crashed = sweep_losses(notebook, tmp_path, ["crashing"], seeds=1)
    assert crashed.trials[0].scores == study.trials[0].scores


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two workers that listen on loopback only."""
    # Without this file, Ray asks cloud metadata servers where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    for name, value in (quiet | dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))).items():
        monkeypatch.setenv(name, value)
    ray = pytest.importorskip("ray")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100_000_000, log_to_driver=False)
        yield
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, handler)


def assert_ray_uses_the_notebooks_state(directory, monkeypatch):
    """The import path, the working directory and the variable are all set after the cluster has started."""
    statement = "with open('reward.txt') as file: reward = VALUE + int(file.read()) + int(os.environ['REWARD'])"
    (directory / "ray_env.py").write_text(ENV_SOURCE.format(header="VALUE = 0", statement=statement))
    monkeypatch.syspath_prepend(directory)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("REWARD", "20")
    monkeypatch.setitem(sys.modules, "ray_env", module := importlib.import_module("ray_env"))
    module.VALUE = 100
    Path("reward.txt").write_text("3")
    assert wb.sweep("dqn", module.Env, backend="ray", workers=1, **OPTIONS).runs.score[0] == 123
    monkeypatch.setattr(sweeping, "_run_pending_trials", lambda *_: [])
    assert wb.sweep("dqn", module.Env, **OPTIONS).runs.status[0] == "finished"
    Path("reward.txt").write_text("4")
    assert wb.sweep("dqn", module.Env, **OPTIONS).runs.status[0] == "waiting"


def test_ray_matches_local_results_when_a_worker_is_killed(study, cluster, tmp_path, monkeypatch):
    log = tmp_path / "log"
    names = run_cell(LOG=str(log))
    remote = sweep_losses(names, tmp_path / "runs", ["killed_once"], backend="ray", checkpoint_seconds=0)
    assert Path(f"{log}.killed").exists()
    assert log.read_text().split().count("40") == 3  # the killed run did not start again from step 0
    for index in range(6):
        assert_runs_equal(remote.load(index), study.load(index))
    assert remote.table().drop(columns="loss").equals(study.table().drop(columns="loss")[:2])
    assert_ray_uses_the_notebooks_state(tmp_path, monkeypatch)
    children = [child for child in psutil.Process(os.getpid()).children(recursive=True) if child.status() != "zombie"]
    listening = {item.laddr.ip for child in children for item in child.net_connections() if item.status == "LISTEN"}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_several_algorithms_and_envs(tmp_path):
    envs = ["CartPole-v1", lambda: gym.make_vec("CartPole-v1", 2, "async", max_episode_steps=3)]
    options = {"seeds": [4], "steps": 10, "evaluations": 1, "workers": 1, "progress": False}
    study = wb.sweep(["dqn", "ppo"], envs, {"hidden": [(8,), (8, 8)]}, folder=tmp_path, **options)
    assert study.labels[3] == "algorithm=ppo, hidden=(8, 8)"
    assert study.runs.env.tolist() == ["CartPole-v1 #1", "CartPole-v1 #2"] * 4
    assert study.scores(3)["CartPole-v1 #2"] == 3
    unscaled = dict.fromkeys(study.envs, (0, 1))
    assert study.table(scale=unscaled).iqm[3] == (study.runs.score[6] + 3) / 2


def test_variants_change_several_settings_together_and_combine_with_the_grid(without_workers, tmp_path):
    grid = {"agent": {"plain": {}, "slow": {"lr": 1e-4, "n_step": 2}}, "gamma": [0.5, 0.9]}
    study = wb.sweep("dqn", "CartPole-v1", grid, seeds=1, lr=1e-2, n_step=1, folder=tmp_path, **QUICK)
    created = [trial.job.build_run().settings for trial in study.trials]
    assert study.labels[2] == "agent=slow, gamma=0.5"
    assert [(item.lr, item.n_step, item.gamma) for item in created[1:3]] == [(1e-2, 1, 0.9), (1e-4, 2, 0.5)]


def test_network_factory_is_called_per_seed(without_workers, tmp_path):
    study = wb.sweep("dqn", "CartPole-v1", seeds=2, network=lambda: torch.nn.Linear(4, 2), folder=tmp_path, **QUICK)
    before = torch.get_rng_state()
    first, second, repeated = (study.trials[index].job.build_run().agent.network.weight for index in (0, 1, 0))
    assert torch.equal(first, repeated) and not torch.equal(first, second)
    assert torch.equal(before, torch.get_rng_state())


@pytest.fixture
def in_process_pool(monkeypatch):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())


def test_score_may_be_the_success_rate(in_process_pool, tmp_path):
    def sweep_with_score(env, score):
        return wb.sweep("dqn", env, seeds=1, score=score, folder=tmp_path, **QUICK | {"episodes": 20})

    def make_bit_flip():
        return gym.make("workbench/BitFlip-v0", bits=2)

    success, returns = sweep_with_score(make_bit_flip, "success"), sweep_with_score(make_bit_flip, "return")
    evaluation = success.load(0).evaluate(20)
    assert (success.runs.score[0], returns.runs.score[0]) == (evaluation.success_rate, evaluation.mean)
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.warns(UserWarning, match="1 of 1 runs failed.*needs info..is_success"):
        sweep_with_score("CartPole-v1", "success")


def test_non_finite_score_fails_the_run_and_is_excluded_from_the_table(in_process_pool, tmp_path):
    class InfiniteReward(gym.envs.classic_control.CartPoleEnv):
        def step(self, action):
            return super().step(action)[0], float("inf"), True, False, {}

    with pytest.warns(UserWarning, match="reward from the env is not finite"):
        study = wb.sweep("dqn", InfiniteReward, seeds=1, folder=tmp_path, **QUICK)
    assert study.table().failed.tolist() == [1]


def test_no_checkpoint_is_deleted_while_it_is_memory_mapped(in_process_pool, tmp_path, monkeypatch):
    """Windows refuses that."""
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("needs the process's memory maps")
    unlink, mapped_when_deleted = Path.unlink, []

    def record_unlink(path, **options):
        if path.name == jobs.CHECKPOINT and path.exists():
            mapped_when_deleted.append(str(path) in {mapping.path for mapping in psutil.Process().memory_maps()})
        unlink(path, **options)

    for is_corrupt in (False, True):
        options = QUICK | {"steps": 40, "seeds": 1, "folder": tmp_path / str(is_corrupt)}
        expected = wb.sweep("dqn", "CartPole-v1", **options).trials[0]
        jobs._write_dependencies(jobs.read_dependencies(expected.directory), expected.directory)
        (expected.directory / jobs.RESULT).unlink()
        if is_corrupt:
            content = (path := expected.directory / jobs.CHECKPOINT).read_bytes()
            path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with monkeypatch.context() as patch, pytest.warns(match="retrained") if is_corrupt else nullcontext():
            patch.setattr(Path, "unlink", record_unlink)
            assert wb.sweep("dqn", "CartPole-v1", keep_runs=False, **options).trials[0].scores == expected.scores
    assert mapped_when_deleted == [False, False]


def test_loaded_study_counts_failed_runs_until_they_succeed(in_process_pool, tmp_path):
    def compute_loss(agent, batch):
        if (tmp_path / "broken").exists():
            raise ZeroDivisionError
        return wb.dqn_loss(agent, batch)

    grid, options = {"loss": [compute_loss, halved]}, QUICK | {"steps": 40, "folder": tmp_path}
    wb.sweep("dqn", "CartPole-v1", grid, seeds=1, **options)
    (tmp_path / "broken").touch()
    with pytest.warns(UserWarning, match="1 of 4 runs failed"):
        study = wb.sweep("dqn", "CartPole-v1", grid, seeds=2, **options)
    pd.testing.assert_frame_equal(wb.load_study(tmp_path).table(), study.table())
    pd.testing.assert_frame_equal(wb.load_study(tmp_path).runs, study.runs)
    (tmp_path / "broken").unlink()
    wb.sweep("dqn", "CartPole-v1", grid, seeds=2, **options)
    assert wb.load_study(tmp_path).table()[["runs", "failed"]].values.tolist() == [[2, 0], [2, 0]]


def test_scores_and_histories_have_the_tasks_returns_under_a_reward_wrapper(in_process_pool, tmp_path):
    def make_env():
        return gym.wrappers.NormalizeReward(gym.make("CartPole-v1", max_episode_steps=5))

    (trial,) = wb.sweep("dqn", make_env, seeds=1, folder=tmp_path, **QUICK | {"steps": 40}).trials
    assert trial.scores == (5,) * 5
    assert trial.history.episodes["return"].tolist() == [5] * 8


def test_env_instance_keeps_attributes_that_its_constructor_does_not_set(in_process_pool, tmp_path):
    class Pole(gym.envs.classic_control.CartPoleEnv, gym.utils.EzPickle):
        def __init__(self):
            super().__init__()
            gym.utils.EzPickle.__init__(self)

    (env := Pole()).x_threshold = 0.0  # the first step ends the episode
    assert wb.sweep("dqn", env, seeds=1, folder=tmp_path, **QUICK | {"steps": 4}).runs.score[0] == 1


def test_loss_class_is_instantiated_per_seed(without_workers, tmp_path):
    loss = partial(torch.nn.Linear, 1, 1)
    study = wb.sweep("dqn", "CartPole-v1", seeds=2, loss=loss, folder=tmp_path, **QUICK)
    first, second, repeated = (study.trials[index].job.build_run().agent.loss.weight for index in (0, 1, 0))
    assert torch.equal(first, repeated) and not torch.equal(first, second)


NETWORK = torch.nn.Linear(4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"learning_rate": [1e-3]}}, "Did you mean 'lr'"),
        ({"grid": {"lr": [1e-3, -1]}}, "lr=-1"),
        ({"grid": {"lr": 1e-3}}, "must be a list"),
        ({"grid": {"lr": [1e-3, 0.001]}}, "same run twice"),
        ({"grid": {"lr": [1e-3]}, "lr": 1e-3}, "both"),
        ({"seed": 1}, "use seeds="),
        ({"grid": [{"lr": 1e-3}]}, "grid=.*dictionary"),
        ({"grid": {"lr": {"low": 1e-3}}}, "a dict from names to dicts of settings"),
        ({"grid": {"agent": {"mine": {"seed": 1}}}}, "use seeds="),
        ({"grid": {"agent": {"mine": {"lr": 1e-3}}, "lr": [1e-2]}}, "lr is set by two entries"),
        ({"grid": {"score": {"mine": {}}}}, "its own column 'score'"),
        ({"network": NETWORK}, r"instance of Linear.*network=Linear.*network=lambda: Linear"),
        ({"grid": {"network": [NETWORK]}}, "instance of Linear"),
        ({"grid": {"agent": {"mine": {"loss": NETWORK}}}}, "loss is an instance of Linear.*loss=Linear"),
        ({"network": lambda: NETWORK}, "returns an existing instance"),
        ({"score": "length"}, "'return' or 'success'"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": 10**12}, "over 100,000 runs"),
        ({"backend": "dask"}, "'local' or 'ray'"),
    ],
)
def test_invalid_arguments_raise_before_any_run(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.sweep("dqn", "CartPole-v1", steps=10, folder=tmp_path / "runs", **options)
    assert not (tmp_path / "runs").exists()


def test_version_1_result_loads(tmp_path):
    (directory := tmp_path / "0123abcd-seed-7").mkdir()
    shutil.copy(Path(__file__).with_name("version-1.result"), directory / jobs.RESULT)
    assert jobs.read_result(directory)[1]["notes"] == []
    study = wb.load_study(tmp_path)
    (trial,) = study.trials
    assert (study.marks, study.name, trial.seed) == ((0, 20, 40), "dqn on CartPole-v1", 7)
    assert trial.history.episodes.length.tolist() == [18]
    assert study.table().iqm[0] == trial.history.tables["scores"].column("return")[-1]


def test_study_loads_without_its_sweep_in_a_later_release(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())
    call = {"seeds": 2, "folder": tmp_path, **QUICK, "steps": 60, "evaluations": 2}
    study = wb.sweep("dqn", ["CartPole-v1", "FrozenLake-v1"], {"lr": [3e-5, 1e-3]}, **call)
    monkeypatch.setattr(wb, "__version__", "9.0.0")
    loaded = wb.load_study(tmp_path)
    pd.testing.assert_frame_equal(loaded.table(), study.table())
    pd.testing.assert_frame_equal(loaded.runs, study.runs)
    with pytest.warns(UserWarning, match="saved with workbench"):
        assert_runs_equal(loaded.load(5), study.load(5))

    wb.sweep("dqn", "CartPole-v1", {"lr": [1e-3]}, **call)
    wb.sweep("dqn", "CartPole-v1", **call | {"steps": 30, "seeds": 1})
    with pytest.raises(ValueError, match="steps=30, evaluations=2; steps=60"):
        wb.load_study(tmp_path)
    table = wb.load_study(tmp_path, steps=60).table()
    assert list(zip(table.runs, table.release == "9.0.0", strict=True)) == [(4, False), (2, True), (4, False)]
    with pytest.raises(FileNotFoundError, match="no finished runs"):
        wb.load_study(tmp_path / "other")


def halved(agent, batch):
    return wb.dqn_loss(agent, batch)[0] / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("with_origin", [True, False], ids=["now", "as 0.2.0 wrote them"])
@pytest.mark.parametrize(
    ("algorithm", "env", "grid"),
    [
        ("dqn", ["CartPole-v1", "FrozenLake-v1"], {"loss": [wb.dqn_loss, halved]}),
        ("dqn", [partial(wb.BitFlip, 3), partial(wb.BitFlip, 4)], {"lr": [1e-4, 1e-3]}),
        (["alphazero", "dqn"], "tic-tac-toe", {}),
    ],
)
def test_loaded_study_has_the_rows_and_envs_of_its_sweep(tmp_path, monkeypatch, algorithm, env, grid, with_origin):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())
    if not with_origin:
        write = jobs._write_result
        monkeypatch.setattr(jobs, "_write_result", lambda job, *rest: write(replace(job, origin=None), *rest))
    study = wb.sweep(algorithm, env, grid, seeds=1, folder=tmp_path, **QUICK | {"steps": 8, "evaluations": 1})
    loaded = wb.load_study(tmp_path)
    assert loaded.envs == study.envs
    columns = ["runs", "iqm", "p_better"]
    pd.testing.assert_frame_equal(loaded.table()[columns], study.table()[columns])
    assert "loss" not in grid or loaded.labels == ["loss=default", "loss=halved"]


def test_env_is_the_same_in_results_with_and_without_an_origin(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())
    (directory := tmp_path / "aaaa-seed-7").mkdir()
    shutil.copy(Path(__file__).with_name("version-1.result"), directory / jobs.RESULT)
    wb.sweep("dqn", "CartPole-v1", seeds=1, folder=tmp_path, **QUICK | {"steps": 40, "evaluations": 2})
    study = wb.load_study(tmp_path)
    assert (study.envs, study.table().iqm.notna().tolist()) == (["CartPole-v1"], [True, True])


def test_indistinguishable_runs_are_not_pooled(tmp_path):
    for digest in ("aaaa", "bbbb"):
        (directory := tmp_path / f"{digest}-seed-7").mkdir()
        shutil.copy(Path(__file__).with_name("version-1.result"), directory / jobs.RESULT)
    with pytest.warns(UserWarning, match="may be their env"):
        assert wb.load_study(tmp_path, env="CartPole-v1").labels == ["code=aaaa", "code=bbbb"]
    with pytest.raises(ValueError, match="none on 'Acrobot-v1'"):
        wb.load_study(tmp_path, env="Acrobot-v1")
