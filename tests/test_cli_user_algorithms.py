"""The command line with a user's algorithms, optimisers, schedules and stages."""

import importlib
import json
import sys
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests.studies.pools import InProcessPool
from tests.toys import assert_runs_equal
from tests.user_code import ALGORITHM_SOURCE, OFFLINE_SOURCE, save_dataset
from workbench.algorithms.registry import ALGORITHMS
from workbench.cli import main
from workbench.studies import sweeping

FUNCTIONS = """
def create_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)

def grow(step):
    return 1 + step / 10

def halve_gamma(run):
    return lambda ctx: run.set(gamma=0.5)

unregistered = wb.Algorithm("other-q", MyQ, wb.OffPolicyPipeline)
"""
FLAGS = ["--hidden", "8", "--batch-size", "8", "--warmup-steps", "10", "--capacity", "100", "--quiet"]
SETTINGS = {"hidden": (8,), "batch_size": 8, "warmup_steps": 10, "capacity": 100}


@pytest.fixture(autouse=True)
def _write_module(tmp_path, monkeypatch, restore_registry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("my_code.py").write_text(ALGORITHM_SOURCE + OFFLINE_SOURCE + FUNCTIONS)
    importlib.invalidate_caches()
    yield
    sys.modules.pop("my_code", None)


def train_directly(algorithm, env, steps, **settings):
    run = wb.experiment(algorithm, env, **settings)
    run.train(steps, progress=False)
    return run


@pytest.mark.parametrize("name", ["my-q", "unregistered"])
def test_train_resumes_and_evaluate_reads_a_users_algorithm(capsys, name):
    code = ["--optimizer", "my_code:create_sgd", "--scale", "my_code:grow", "--stages", "my_code:halve_gamma"]
    command = ["train", "--note", "No, 1.10", f"my_code:{name}", "CartPole-v1", "--activation", "tanh", *FLAGS, *code]
    command += ["--milestones", "5", "--centered", "--folder", "a"]
    assert main([*command, "--steps", "20"]) == 0
    assert main([*command, "--steps", "30"]) == 0, capsys.readouterr().err
    assert main(["train", f"my_code:{name}", "--folder", "a", *code, "--steps", "40"]) == 0, capsys.readouterr().err
    module = sys.modules["my_code"]
    algorithm = ALGORITHMS.get(name, module.unregistered)
    functions = {"optimizer": module.create_sgd, "scale": module.grow, "stages": [module.halve_gamma]}
    settings = {"note": "No, 1.10", "activation": "Tanh", "milestones": (5,), "centered": True}
    expected = train_directly(algorithm, "CartPole-v1", 40, **SETTINGS, **settings, **functions)
    assert_runs_equal(loaded := wb.load("a", algorithm=algorithm, **functions), expected)
    assert dict(loaded.settings).items() >= settings.items()
    capsys.readouterr()
    assert main(["evaluate", "a", "--algorithm", f"my_code:{name}", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == expected.evaluate(2).returns.tolist()


def test_help_lists_the_fields_of_the_config(capsys):
    with pytest.raises(SystemExit):
        main(["train", "my_code:algorithm", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--activation X of 100% of the layers; ReLU or Tanh; without a preset: ReLU" in text
    assert "--gae-lambda" not in text


def test_offline_run_counts_updates_and_resumes_only_with_its_dataset(capsys):
    save_dataset("data.demos")
    command = ["train", "my_code:offline-q", "--dataset", "data.demos", "--hidden", "8", "--batch-size", "8", "--quiet"]
    for steps in ("5", "12"):
        assert main([*command, "--steps", steps]) == 0, capsys.readouterr().err
    expected = train_directly("offline-q", None, 12, dataset="data.demos", hidden=(8,), batch_size=8)
    assert_runs_equal(run := wb.load(directory := "runs/offline-q-data-0"), expected)
    assert run.agent.updates == 12
    assert main(["evaluate", directory]) == 2
    assert "--env" in capsys.readouterr().err
    assert main(["evaluate", directory, "--env", "CartPole-v1", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == expected.evaluate(2, env="CartPole-v1").returns.tolist()
    save_dataset("data.demos", seed=1)
    assert main([*command, "--steps", "20"]) == 2
    assert "another dataset" in capsys.readouterr().err


def test_sweep_grid_accepts_code_references(monkeypatch):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())
    grid = ["--grid", "optimizer=AdamConfig(betas=(0.5, 0.9)),my_code:create_sgd"]
    options = ["--steps", "20", "--seeds", "1", "--evaluations", "1", "--episodes", "1", "--folder", "s"]
    assert main(["sweep", "my_code:unregistered,dqn", "CartPole-v1", *FLAGS, *grid, *options]) == 0
    assert pd.read_csv("s/table.csv")[["algorithm", "optimizer", "runs"]].to_numpy().tolist() == [
        [name, optimizer, 1]
        for name in ("other-q", "dqn")
        for optimizer in ("AdamConfig(betas=(0.5, 0.9))", "create_sgd")
    ]


@pytest.mark.parametrize(
    "line",
    [
        "algorithm: my_code:algorithm",
        "algorithm: dqn\noptimizer: my_code:create_sgd",
        "algorithm: dqn\nlr: my_code:grow",
        "algorithm: dqn\nstages: [my_code:halve_gamma]",
        "algorithm: dqn\ngrid:\n  lr: [0.1, 'my_code:grow']",
        "algorithm: dqn\ngrid:\n  agent:\n    mine:\n      algorithm: my_code:algorithm",
    ],
)
def test_config_file_never_imports_code(capsys, line):
    Path("s.yaml").write_text(f"env: CartPole-v1\nsteps: 9\n{line}")
    assert main(["sweep", "s.yaml"]) == 2
    assert "named on the command line" in capsys.readouterr().err
    assert "my_code" not in sys.modules


def test_checkpoint_never_imports_code(capsys):
    assert main(["train", "my_code:my-q", "CartPole-v1", *FLAGS, "--steps", "1", "--folder", "a"]) == 0
    del sys.modules["my_code"], ALGORITHMS["my-q"]
    assert main(["evaluate", "a"]) == 2
    assert "--algorithm module:Name" in capsys.readouterr().err
    assert "my_code" not in sys.modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my_code:MyQ CartPole-v1", "It has: algorithm, unregistered, my-q"),
        ("my_code.py:algorithm CartPole-v1", "without .py"),
        ("my_code:my-q CartPole-v1 --activation gelu", "'ReLU' or 'Tanh'"),
        ("my_code:my-q CartPole-v1 --scale my_code:grew", "Did you mean 'grow'"),
        ("dqn CartPole-v1 --stages halve_gamma", "expected module:name"),
        ("dqn CartPole-v1 --optimizer AdamConfig(eps=-1)", "optimizer.eps"),
    ],
)
def test_invalid_reference_or_value_is_reported(capsys, arguments, message):
    assert main(["train", *arguments.split(), "--steps", "9"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
