"""Enums, paths and nested models as fields of a user's config, through checkpoints, sweeps and the command line."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.studies.pools import InProcessPool
from tests.toys import assert_runs_equal
from tests.user_code import ALGORITHM_SOURCE, run_cell
from workbench.cli import main
from workbench.studies import sweeping

pytestmark = [pytest.mark.usefixtures("restore_registry"), pytest.mark.filterwarnings("error::UserWarning")]
SOURCE = f"""{ALGORITHM_SOURCE}
from enum import Enum, IntEnum, StrEnum
from pathlib import Path
from pydantic import BaseModel

class Sign(Enum):
    PLUS = "+"
    MINUS = "-"

class Mode(StrEnum):
    FAST = "fast"
    SLOW = "slow"

class Level(IntEnum):
    LOW = 1
    HIGH = 2

class Shaping(BaseModel, frozen=True):
    offset: float = 0.0
    sign: Sign = Sign.PLUS
    widths: tuple[int, ...] = (1,)

class TypedConfig(MyConfig):
    sign: Sign = Sign.PLUS
    mode: Mode = Mode.FAST
    levels: tuple[Level, ...] = (Level.LOW,)
    weights: dict[Mode, float] = {{}}
    table: Path | None = None
    shaping: Shaping = Shaping()

class TypedQ(MyQ):
    config_class = TypedConfig

    def build_networks(self):
        super().build_networks()
        self.phase, self.level = Sign.PLUS, Level.LOW

    def train_step(self, batch):
        config = self.config
        factor = (1 if config.sign is Sign.PLUS else -1) * (1 if config.mode is Mode.FAST else 3)
        batch.reward = factor * batch.reward + config.shaping.offset
        self.phase, self.level = Sign.MINUS, Level.HIGH
        return super().train_step(batch)

typed = wb.register_algorithm(wb.Algorithm("typed-q", TypedQ, wb.OffPolicyPipeline))
"""
SETTINGS = {"hidden": (8,), "batch_size": 8, "warmup_steps": 10, "capacity": 100}
TYPED_SETTINGS = {
    "sign": "-",
    "mode": "slow",
    "levels": (2, 1),
    "weights": {"slow": 0.5},
    "table": "data/table.csv",
    "shaping": {"offset": 0.5, "sign": "-", "widths": (2, 3)},
}


def train_run(steps, **settings):
    run = wb.experiment("typed-q", "CartPole-v1", threads=1, **SETTINGS, **settings)
    run.train(steps, progress=False)
    return run


def describe_settings(run):
    """The reprs show the types, which == ignores for a StrEnum."""
    owners = run.settings, run.agent, run.agent.config
    return [repr(getattr(owner, name)) for owner in owners for name in TYPED_SETTINGS]


@pytest.mark.parametrize("settings", [{}, TYPED_SETTINGS], ids=["defaults", "given"])
@pytest.mark.parametrize("method", ["load", "restore"])
def test_typed_settings_and_enum_attributes_resume_exactly(tmp_path, settings, method):
    run_cell(SOURCE)
    original = train_run(20, **settings)
    original.save(tmp_path)
    namespace = run_cell(SOURCE)  # new classes, as in a new kernel
    if method == "load":
        run = wb.load(tmp_path)
    else:
        run = train_run(0, **({} if settings else TYPED_SETTINGS))
        run.restore(tmp_path)
    assert describe_settings(run) == describe_settings(original)
    assert run.agent.phase is namespace["Sign"].MINUS and run.agent.level is namespace["Level"].HIGH
    assert namespace["Sign"].PLUS.value == "+" and namespace["TypedConfig"]().shaping.offset == 0
    run.train(10, progress=False)
    assert_runs_equal(run, train_run(30, **settings))


def test_removed_enum_member_raises_and_leaves_the_run_unchanged(tmp_path):
    run_cell(SOURCE)
    train_run(20, mode="slow").save(tmp_path)
    run_cell(SOURCE.replace('"slow"', '"careful"'))
    with pytest.raises(ValueError, match="mode='slow'"):
        wb.load(tmp_path)
    run = train_run(0)
    with pytest.raises(ValueError, match="mode='slow'"):
        run.restore(tmp_path)
    assert_runs_equal(run, train_run(0))


def test_sweep_labels_reuses_and_loads_typed_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())
    options = {"steps": 20, "seeds": 1, "evaluations": 1, "episodes": 1, "progress": False, "folder": tmp_path}
    for _ in range(2):  # the second sweep has new classes, and must reuse the runs of the first
        namespace = run_cell(SOURCE)
        sign, mode, shaping = (namespace[name] for name in ("Sign", "Mode", "Shaping"))
        grid = {"mode": list(mode), "table": [Path("a"), Path("b")], "shaping": [shaping(), shaping(sign=sign.MINUS)]}
        study = wb.sweep("typed-q", "CartPole-v1", grid, sign=sign.MINUS, **options, **SETTINGS)
        assert not study.failures and len(list(tmp_path.glob("*-seed-0"))) == 8
    assert study.settings[-1] == {
        "mode": "SLOW",
        "table": "b",
        "shaping": "Shaping(offset=0.0, sign=MINUS, widths=(1,))",
    }
    loaded = wb.load_study(tmp_path)
    assert loaded.settings == study.settings
    expected = train_run(20, sign="-", mode="slow", table="b", shaping={"sign": "-"})
    for run in (study.load(7), loaded.load(7)):
        assert describe_settings(run) == describe_settings(expected)
        assert all(map(torch.equal, run.agent.parameters(), expected.agent.parameters()))


def test_command_line_resumes_only_with_the_same_typed_settings(tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    request.addfinalizer(lambda: sys.modules.pop("typed_code", None))
    Path("typed_code.py").write_text(SOURCE)
    importlib.invalidate_caches()
    command = ["train", "typed_code:typed", "CartPole-v1", "--quiet", "--folder", "a", "--capacity", "100"]
    command += ["--mode", "slow", "--table", "b.csv", "--levels", "2", "--shaping"]
    for steps in ("5", "10"):
        assert main([*command, "{offset: 0.5}", "--steps", steps]) == 0, capsys.readouterr().err
    run = wb.load("a")
    assert (run.steps, run.agent.table, run.agent.shaping.offset) == (10, Path("b.csv"), 0.5)
    assert main([*command, "{offset: 1}", "--steps", "15"]) != 0
    assert "holds a run with shaping=" in capsys.readouterr().err
