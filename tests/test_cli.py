import json
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest

import workbench as wb
from tests.toys import assert_runs_equal
from workbench.algorithms.parsing import format_value, parse_grid_values, parse_setting
from workbench.cli import main
from workbench.core.yaml_files import read_yaml

ROOT = Path(__file__).parents[1]
FLAGS = "dqn CartPole-v1 --hidden 8,8 --lr 3e-4 --warmup-steps 50 --prioritized true --n_step 2 --seed 3".split()  # noqa: SIM905
SETTINGS = {"hidden": (8, 8), "lr": 3e-4, "warmup_steps": 50, "prioritized": True, "n_step": 2, "seed": 3}
CLEAN = (
    "algorithm: dqn\nenv: CartPole-v1\nsteps: 200\nhidden: [8, 8]\nlr: 0.0003\nwarmup_steps: 50\nprioritized: true\n"
)
CLEAN += "n_step: 2\nseed: 3\n"
IRREGULAR = (
    "\ufeffAlgorithm: DQN\r\n\r\nENV: CartPole-v1 \r\nsteps: 2.0e2\r\nSettings:\r\n  hidden: 8, 8\r\n  LR: '3E-4'\r\n"
)
IRREGULAR += "  warmup-steps: 5_0\r\n  prioritized: Yes\r\n  n_step: 2.0\r\n  seed: 3"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_expected_run(steps):
    run = wb.experiment("dqn", "CartPole-v1", **SETTINGS)
    run.train(steps, progress=False)
    return run


def test_train_resumes_and_evaluate_reads_its_run(capsys):
    assert main(["train", *FLAGS, "--steps", "101"]) == 0
    assert "101/101" in capsys.readouterr().err
    assert main(["train", *FLAGS, "--steps", "150"]) == 0
    assert main(["train", "--folder", "runs/dqn-CartPole-v1-3", "--steps", "200"]) == 0
    assert "Resuming from step 150" in capsys.readouterr().err
    assert_runs_equal(wb.load("runs/dqn-CartPole-v1-3"), run := train_expected_run(200))
    assert pd.read_csv("runs/dqn-CartPole-v1-3/episodes.csv").equals(run.history.episodes)
    assert main(["evaluate", "runs/dqn-CartPole-v1-3", "--episodes", "3", "--seed", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == run.evaluate(3, seed=1).returns.tolist()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_command_saves_and_resumes(monkeypatch, number):
    command, update = ["train", *FLAGS, "--steps", "200", "--folder", "a", "--checkpoint-every", "1000"], wb.DQN.update
    with monkeypatch.context() as patch:
        patch.setattr(
            wb.DQN, "update", lambda *args: (args[0].updates or signal.raise_signal(number), update(*args))[1]
        )
        assert main(command) == 130
    assert 0 < wb.load("a").steps < 200
    assert main(command) == 0
    assert_runs_equal(wb.load("a"), train_expected_run(200))


def test_different_settings_do_not_resume_a_saved_run(capsys):
    main(["train", *FLAGS, "--steps", "60", "--folder", "a"])
    assert main(["train", *FLAGS, "--steps", "90", "--folder", "a", "--gamma", "0.5"]) == 2
    assert "holds a run with gamma=0.99, not 0.5" in capsys.readouterr().err
    assert wb.load("a").steps == 60


def test_command_resumes_a_run_saved_with_older_presets(capsys):
    Path("a").mkdir()
    shutil.copy(Path(__file__).parent / "training/version-1.checkpoint", "a/run.checkpoint")
    command = ["train", "dqn", "CartPole-v1", "--steps", "60", "--folder", "a", "--hidden"]
    assert main([*command, "5"]) == 2
    assert "hidden=4" in capsys.readouterr().err
    assert main([*command, "4"]) == 0
    command[4] = "80"
    assert main([*command, "4"]) == 0  # now that this release has saved it
    assert (wb.load("a").steps, wb.load("a").settings.gamma) == (80, 0.98)


PASTED = IRREGULAR.replace(" ", "\xa0")  # from a web page


@pytest.mark.parametrize("text", [CLEAN, IRREGULAR, PASTED], ids=["clean", "irregular", "pasted"])
def test_config_file_is_equivalent_to_flags(text):
    Path("run.yaml").write_bytes(text.encode())
    assert main(["train", "run.yaml", "--folder", "a"]) == 0
    assert_runs_equal(wb.load("a"), train_expected_run(200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "learning_rate: 1", "Did you mean 'lr'"),
        (CLEAN + "LR: 1", "key twice"),
        (CLEAN + "gamma: 0,99", "gamma"),
        (CLEAN + "gamma: yes", "gamma cannot be"),
        (CLEAN + "capacity: 10,000", "comma"),
        (CLEAN + "epochs: 3", "does not apply to dqn"),
        (CLEAN + "gamma: __import__('os').mkdir('ran')", "not a number"),
        (CLEAN + "gamma: !!python/object/apply:os.mkdir [ran]", "constructor"),
        (CLEAN + "gamma: " + "[" * 1000, "16 levels"),
        (CLEAN.replace("CartPole", "this:CartPole"), "imports code"),
        (CLEAN.replace("CartPole", "Cartpole"), "CartPole"),
        (CLEAN.replace("steps: 200\n", ""), "--steps"),
        (CLEAN.replace("200", "20.000"), "write 20 or 20000"),
        (CLEAN.replace("0.0003", "Linear(1e-3, 0, 5.000)"), "write 5 or 5000"),
        (CLEAN.replace("[8, 8]", "[1,000, 8]"), "comma"),
        (CLEAN.replace("lr: ", "lr:"), "line 5 (lr:0.0003)"),
        (CLEAN + "settings:\n\tgamma: 0.5", "with spaces"),
        (f"```yaml\n{CLEAN}```", "line 1 (```yaml)"),
        (CLEAN + "seeds: 3", "workbench sweep"),
        ("behaviors: {}", "load_trainer_config"),
        ("", "it is empty"),
    ],
    ids=range(21),
)
def test_invalid_config_file_is_reported_without_side_effects(capsys, text, message):
    Path("run.yaml").write_text(text)
    assert main(["train", "--config", "run.yaml"]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["run.yaml"]


@pytest.mark.parametrize("folder", ["1.10", "007", "2024_01_05", "2024-01-05"])
def test_numeric_directory_name_in_a_config_file_is_preserved(folder):
    Path("run.yaml").write_text(f"{CLEAN}gamma: 1.000\nfolder: {folder}")
    assert main(["train", "run.yaml", "--steps", "1"]) == 0
    assert wb.load(folder).settings.gamma == 1


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("lr: [Linear(1e-3, 0, 100), 1e-3]", [wb.Linear(1e-3, 0, 100), 1e-3]),
        ("lr: [{start: 1e-3, end: 0, steps: 1e2}, 0, 0.5]", [wb.Linear(1e-3, 0, 100), 0, 0.5]),
        ("hidden: [(64, 64), (32,), [8]]", [(64, 64), (32,), (8,)]),
        ("device: [cpu, 'cuda:0']", ["cpu", "cuda:0"]),
        ("demos: A.demo, B.demo", ["A.demo", "B.demo"]),
    ],
)
def test_grid_values_are_parsed(line, values):
    Path("s.yaml").write_text(line)
    assert parse_grid_values(*read_yaml("s.yaml").popitem()) == values


def test_flags_accept_conventional_syntax():
    named = ["--algorithm", "dqn", "--env", "CartPole-v1", "--prioritized", "--steps", "2e1", "--folder", "a"]
    assert main(["train", *named]) == 0
    assert (wb.load("a").settings.prioritized, wb.load("a").steps) == (True, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "For a start"),
        ("train dqn CartPole-v1 --steps 9 --env Acrobot-v1", "env is given twice"),
        ("train dqn CartPole-v1 --steps 9 --hidden 64 64", "commas"),
        ("sweep dqn CartPole-v1 --steps 9 --grid lr=1 --grid LR=2", "LR twice"),
        ("sweep dqn CartPole-v1 --steps 9 --lr 1e-3,1e-2", "--grid"),
        ("evaluate a --episode 3", "Did you mean 'episodes'"),
        ("lab --copy-only --port 8890", "--port=8890 is for JupyterLab"),
    ],
)
def test_invalid_flags_are_reported_without_side_effects(capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_env_from_the_working_directory_loads_and_reports_its_exception(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [item for item in sys.path if item])
    Path("my_envs.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Mine-v0', gym.spec('CartPole-v1').entry_point, max_episode_steps=3)\n"
        "gym.register('Broken-v0', lambda: gym.wrappers.TransformReward(gym.make('Mine-v0'), len))\n"
    )
    assert main(["train", "dqn", "my_envs:Mine", "--steps", "9", "--folder", "a", "--quiet"]) == 0
    output = capsys.readouterr()
    assert "return 3 " in output.out and output.err.count("warning: Using the latest") == 1
    assert main(["train", "dqn", "my_envs:Broken-v0", "--steps", "9"]) == 1
    assert "the run failed (--traceback shows where). TypeError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", wb.Linear(1e-3, 0, 500)), ("hidden", (5,)), ("hidden", ()), ("rule", wb.PUCT(c1=2)), ("device", "cuda:0"),
     ("hindsight", "final"), ("hindsight", False), ("eval_every", None), ("target_entropy", -1.5)],
)  # fmt: skip
def test_setting_text_round_trip(name, value):
    assert parse_setting(name, format_value(value)) == value
    assert parse_grid_values(name, f"{value!r}, {value!r}") == [value, value]


def test_sweep_command(capsys):
    Path("s.yaml").write_text("algorithm: dqn\nenv: CartPole-v1\nsteps: 60\nseeds: 2\ngrid:\n  hidden: [[8], [4, 4]]\n")
    flags = ["--grid", "lr=1e-3,Linear(1e-2, 0, 50)", "--workers", "1", "--evaluations", "1", "--episodes", "1"]
    assert main(["sweep", "s.yaml", *flags, "--folder", "s"]) == 0
    table = pd.read_csv("s/table.csv")
    assert table.hidden.tolist() == ["(8,)", "(8,)", "(4, 4)", "(4, 4)"]
    scores = [
        wb.experiment("dqn", "CartPole-v1", hidden=(8,), seed=seed).evaluate(1, seed=seed).mean for seed in (0, 1)
    ]
    assert table.iqm[0] == sum(scores) / 2  # 60 steps are all warm-up
    assert "Linear(start=0.01" in capsys.readouterr().out
    assert Path("s/study.png").read_bytes().startswith(b"\x89PNG")


def test_sweep_of_variants_scored_by_success_rate():
    Path("s.yaml").write_text(
        "algorithm: dqn\nenv: workbench/Catch-v0\nsteps: 9\nseeds: 1\nscore: Success\n"
        "grid:\n  agent:\n    Plain:\n    narrow: {Hidden: 4, n-step: '2'}\n  lr: {start: 1e-3, end: 0, steps: 9}\n"
    )
    assert main(["sweep", "s.yaml", "--workers", "1", "--evaluations", "1", "--folder", "s"]) == 0
    table, saved = pd.read_csv("s/table.csv"), wb.load_study("s", score="success").table()
    assert table.agent.tolist() == ["Plain", "narrow"]
    assert (saved.hidden.tolist(), saved.n_step.tolist()) == (["()", "(4,)"], [3, 2])
    assert table.iqm.tolist() == saved.iqm.tolist()


@pytest.mark.parametrize(("algorithm", "name"), [("dqn", "Taxi"), ("dqn", "Mine-v0"), ("alphazero", "Nim")])
def test_env_or_game_loads_from_the_working_directory(monkeypatch, capsys, algorithm, name):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(gym.envs.registration, "registry", dict(gym.registry))
    Path(f"{(module := f'mine_{name[:3]}')}.py").write_text(
        "import gymnasium as gym\nfrom gymnasium.envs.classic_control import CartPoleEnv as Taxi\n"
        "from tests.boards import Nim\ngym.register('Mine-v0', Taxi)\ndef other(): return Taxi()\n"
    )
    for steps in ("64", "128"):
        assert main(["train", algorithm, f"{module}:{name}", "--steps", steps, "--folder", "a"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "a", "--env", f"{module}:{name}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 128
    if name == "Taxi":
        assert main(["train", "dqn", f"{module}:other", "--steps", "200", "--folder", "a"]) == 2
        assert "env=CartPoleEnv, not other" in capsys.readouterr().err


def test_only_a_count_can_be_ambiguous():
    assert parse_setting("epsilon", "Linear(1.000, 0.050, 10000)") == wb.Linear(1, 0.05, 10_000)
    assert parse_setting("epsilon", {"start": "1.000", "end": 0, "steps": 9}) == wb.Linear(1, 0, 9)
    assert parse_grid_values("rule", "PUCT(c1=2.000), gumbel") == [wb.PUCT(2), "gumbel"]
    for name, text in [("epsilon", "Linear(1.000, 0, 20.000)"), ("hidden", "8, 20.000"), ("capacity", "20.000")]:
        with pytest.raises(ValueError, match="write 20 or 20000"):
            parse_setting(name, text)


def test_lab_copies_the_notebooks_without_overwriting(monkeypatch):
    from jupyterlab.labapp import LabApp

    monkeypatch.setattr(LabApp, "launch_instance", (launches := []).append)
    Path("mine").mkdir()
    Path("mine/01-quick-start.ipynb").write_text("edited")
    assert main(["lab", "--port", "8890", "mine", "--no-browser"]) == 0
    assert Path("mine/01-quick-start.ipynb").read_text() == "edited"
    assert Path("mine/10-a-study.ipynb").read_bytes() == (ROOT / "notebooks/10-a-study.ipynb").read_bytes()
    assert launches[0][0] == f"--ServerApp.root_dir={Path('mine').resolve()}"
    assert launches[0][2:] == ["--port=8890", "--no-browser"]
