"""Sweeps over algorithms, optimisers, schedules and stages that a notebook defines."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import workbench as wb
from tests.studies.pools import InProcessPool
from tests.toys import assert_runs_equal
from tests.user_code import ALGORITHM_SOURCE, OFFLINE_SOURCE, run_cell, save_dataset
from workbench.algorithms.registry import ALGORITHMS
from workbench.core.fingerprint import fingerprint
from workbench.studies import sweeping

pytestmark = pytest.mark.usefixtures("restore_registry")
SETTINGS = {"hidden": (8,), "batch_size": 8, "warmup_steps": 10, "capacity": 100}
OPTIONS = {"steps": 30, "seeds": 1, "evaluations": 1, "episodes": 1, "workers": 1, "progress": False}


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())


def train_directly(algorithm, seed=0, **settings):
    run = wb.experiment(algorithm, "CartPole-v1", seed=seed, threads=1, **settings)
    run.train(30, progress=False)
    return run


def assert_same_weights(run, expected):
    assert run.agent.updates == expected.agent.updates > 0
    torch.testing.assert_close(run.agent.state_dict(), expected.agent.state_dict(), rtol=0, atol=0)


def test_worker_trains_notebook_algorithms_and_the_study_loads_without_them(tmp_path):
    registered = run_cell(ALGORITHM_SOURCE)["algorithm"]
    variant = wb.Algorithm("variant", registered.agent_class, wb.OffPolicyPipeline, {"default": {"scale": 3}})
    options = OPTIONS | SETTINGS | {"seeds": 2, "folder": tmp_path}
    study = wb.sweep(["my-q", variant, "dqn"], "CartPole-v1", **options)
    assert (study.name, study.table().runs.tolist()) == ("my-q, variant, dqn on CartPole-v1", [2, 2, 2])
    assert_same_weights(study.load(3), train_directly(registered, seed=1, scale=3, **SETTINGS))

    del ALGORITHMS["my-q"]
    loaded = wb.load_study(tmp_path)
    assert loaded.table().equals(study.table())
    with pytest.raises(ValueError, match="register_algorithm"):
        loaded.load(0)
    assert_runs_equal(loaded.load(0, algorithm=registered), study.load(0))


@pytest.mark.parametrize(
    ("old", "new", "is_reused"),
    [
        ("import workbench as wb", "import workbench as wb\n\nobs = reward = 'named like attributes'", True),
        ("error.square()", "error.abs()", False),
        ("Tunable(0.1, 10)] = 1.0", "Tunable(0.1, 10)] = 2.0", False),
        ("OFFSET = 0.0", "OFFSET = 1.0", False),
    ],
    ids=["unrelated", "method", "default", "global"],
)
def test_code_edit_causes_retraining_and_adds_a_row(tmp_path, in_process, old, new, is_reused):
    for source in (ALGORITHM_SOURCE, ALGORITHM_SOURCE.replace(old, new)):
        run_cell(source)
        study = wb.sweep("my-q", "CartPole-v1", folder=tmp_path, **OPTIONS, **SETTINGS)
    assert_same_weights(study.load(0), train_directly("my-q", **SETTINGS))
    assert wb.load_study(tmp_path).labels == (
        ["my-q on CartPole-v1"] if is_reused else ["algorithm=my-q #1", "algorithm=my-q #2"]
    )


def test_digest_is_the_same_in_a_new_kernel_and_after_use():
    script = "from workbench.core.fingerprint import fingerprint\nprint(fingerprint(algorithm))"
    output = subprocess.check_output([sys.executable, "-c", f"\n\n{ALGORITHM_SOURCE}\n{script}"], text=True)
    algorithm = run_cell(ALGORITHM_SOURCE)["algorithm"]
    train_directly(algorithm, **SETTINGS)
    assert fingerprint(algorithm) == output.strip()


def decay(step):
    return 1 / (100 + step)


def halve_gamma(run):
    return lambda ctx: run.set(gamma=0.5)


def test_optimizers_schedules_and_stages_have_readable_labels(tmp_path, in_process):
    optimizers = [wb.AdamConfig(eps=1e-5), partial(torch.optim.SGD, momentum=0.9)]
    grid = {"optimizer": optimizers, "lr": [decay, wb.Cosine(0.1, 0, 20)]}
    study = wb.sweep("dqn", "CartPole-v1", grid, folder=tmp_path, stages=[halve_gamma], **OPTIONS, **SETTINGS)
    assert study.settings[::3] == [
        {"optimizer": "AdamConfig(eps=1e-05)", "lr": "decay"},
        {"optimizer": "SGD(momentum=0.9)", "lr": "Cosine(start=0.1, end=0.0, steps=20)"},
    ]
    assert wb.load_study(tmp_path).settings == study.settings
    settings = SETTINGS | {"lr": decay, "stages": [halve_gamma]}
    assert_same_weights(study.load(0), train_directly("dqn", optimizer=optimizers[0], **settings))
    assert_same_weights(study.load(2), train_directly("dqn", optimizer=optimizers[1], **settings))


def test_variant_may_choose_its_algorithm(tmp_path, in_process):
    algorithm = run_cell(ALGORITHM_SOURCE)["algorithm"]
    grid = {"agent": {"plain": {}, "mine": {"algorithm": algorithm, "scale": 2}}, "stages": [[], [halve_gamma]]}
    study = wb.sweep("dqn", "CartPole-v1", grid, folder=tmp_path, **OPTIONS, **SETTINGS)
    assert study.labels[::3] == ["agent=plain, stages=[]", "agent=mine, stages=[halve_gamma]"]
    assert_same_weights(study.load(2), train_directly(algorithm, scale=2, **SETTINGS))
    with pytest.raises(ValueError, match="algorithm is set by two entries"):
        wb.sweep(["dqn", "ppo"], "CartPole-v1", grid, folder=tmp_path, **OPTIONS)


def test_offline_sweep_counts_updates_and_depends_on_the_datasets_content(tmp_path, in_process):
    run_cell(ALGORITHM_SOURCE + OFFLINE_SOURCE)
    settings = {"dataset": tmp_path / "data.demos", "hidden": (8,), "batch_size": 8}
    for seed in (0, 1):
        save_dataset(settings["dataset"], seed)
        run = wb.sweep("offline-q", "CartPole-v1", folder=tmp_path / "runs", **OPTIONS, **settings).load(0)
        assert run.agent.updates == 30
        assert_same_weights(run, train_directly("offline-q", **settings))
    with pytest.raises(ValueError, match="needs an env to score"):
        wb.sweep("offline-q", None, **OPTIONS, **settings)


def test_reward_signals_in_a_grid_depend_on_the_content_of_their_demonstrations(tmp_path, in_process):
    grid, directories = {"reward_signals": [[], [wb.GAIL(tmp_path / "data.demos", hidden=(4,))]]}, []
    for seed in (0, 1):
        save_dataset(tmp_path / "data.demos", seed)
        settings = {"hidden": (8,), "batch_size": 8, "warmup_steps": 8, "folder": tmp_path / "runs"}
        study = wb.sweep("dqn", "CartPole-v1", grid=grid, **OPTIONS, **settings)
        assert not any(trial.status == "failed" for trial in study.trials)
        directories.append([trial.directory for trial in study.trials])
    assert [first == second for first, second in zip(*directories, strict=True)] == [True, False]
