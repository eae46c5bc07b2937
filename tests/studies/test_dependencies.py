"""A sweep trains with the notebook's code, and reuses a result only while everything that the run read is unchanged."""

import importlib
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
from gymnasium.envs.toy_text import FrozenLakeEnv

import workbench as wb
from workbench.studies import jobs, sweeping
from workbench.studies.local_pool import LocalPool

ENV_SOURCE = """
import os
import gymnasium as gym
{header}
class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    bonus = 0
    def reset(self, seed=None, options=None):
        return 0, {{}}
    def step(self, action):
        {statement}
        return 0, float(reward) + self.bonus, True, False, {{}}
"""
OPTIONS = {"steps": 4, "seeds": 1, "evaluations": 1, "episodes": 1, "hidden": (4,), "capacity": 50, "progress": False}


class SharedPool(LocalPool):
    """One real worker for all sweeps, which also shows that no job sees the modules of an earlier one."""

    start_count = 0

    def start(self, *arguments):
        self.start_count += 1
        super().start(*arguments)

    def close(self):
        if self._busy:
            super().close()
            self._busy.clear()


@pytest.fixture(scope="module")
def pool():
    yield (shared := SharedPool(1))
    LocalPool.close(shared)


class Project:
    def __init__(self, directory, pool):
        self.directory, self.pool = directory, pool

    def write_env(self, statement, header=""):
        Path("project_env.py").write_text(ENV_SOURCE.format(header=textwrap.dedent(header), statement=statement))

    def import_env(self):
        """As after a kernel restart."""
        self.unload_modules()
        return importlib.import_module("project_env")

    def unload_modules(self):
        for name in [name for name in sys.modules if name.startswith("project_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def run_sweep(self, env, **options):
        """The score, and whether a worker was needed for it."""
        start_count = self.pool.start_count
        study = wb.sweep("dqn", env, **OPTIONS | options)
        assert [trial.error for trial in study.failures] == []
        return study.runs.score[0], "trained" if self.pool.start_count > start_count else "reused"


@pytest.fixture
def project(tmp_path, monkeypatch, pool):
    (directory := tmp_path / "my-packages").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: pool)
    yield (created := Project(directory, pool))
    created.unload_modules()
    gym.registry.pop("Project-v0", None)


def write_text(path, template="{}"):
    def write(value, _):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(template.format(value))

    return write


def write_levels(value, _):
    Path("levels").mkdir(exist_ok=True)
    for index in range(value):
        Path("levels", str(index)).touch()


INPUTS = {
    "local import": ("from project_values import VALUE as reward", write_text("project_values.py", "VALUE = {}")),
    "computed import": (
        "reward = __import__('project_' + str('data.values'), fromlist=['VALUE']).VALUE",
        write_text("project_data/values.py", "VALUE = {}"),
    ),
    "data file": ("with open('reward.txt') as file: reward = file.read()", write_text("reward.txt")),
    "file that C code opens": (
        "import safetensors.numpy; reward = safetensors.numpy.load_file('reward.safetensors')['reward'][0]",
        lambda value, _: safetensors.numpy.save_file({"reward": np.array([value])}, "reward.safetensors"),
    ),
    "directory listing": ("reward = len(os.listdir('levels'))", write_levels),
    "environment variable": ("reward = os.getenv('REWARD')", lambda value, patch: patch.setenv("REWARD", str(value))),
}


@pytest.mark.parametrize("name", INPUTS)
def test_only_a_changed_input_causes_retraining(project, monkeypatch, name):
    statement, set_value = INPUTS[name]
    project.write_env(statement)
    set_value(1, monkeypatch)
    assert project.run_sweep(project.import_env().Env) == (1, "trained")
    assert project.run_sweep(project.import_env().Env) == (1, "reused")
    set_value(2, monkeypatch)
    assert project.run_sweep(project.import_env().Env) == (2, "trained")


def test_earlier_results_are_kept_and_not_pooled_with_those_of_other_data(project):
    project.write_env(INPUTS["data file"][0])
    env = project.import_env().Env
    for reward, seeds, expected in [(1, 1, "trained"), (2, 2, "trained"), (1, 1, "reused")]:
        Path("reward.txt").write_text(str(reward))
        assert project.run_sweep(env, seeds=seeds) == (reward, expected)
    with pytest.warns(UserWarning, match="distinguished by `code`"):
        assert wb.load_study().table()[["runs", "iqm"]].values.tolist() == [[1, 1], [2, 2]]


def test_comments_unused_globals_and_output_files_are_not_dependencies(project):
    statement = "reward = 1; open('log.txt', 'a').close(); open('out.txt', 'w').close(); open('out.txt').close()"
    project.write_env(statement, header := "import threading, time\nLOCK, STARTED = threading.Lock(), time.time()")
    assert project.run_sweep(project.import_env().Env) == (1, "trained")
    project.write_env(statement, f"# a comment\n\n{header}")
    for name in ("log.txt", "out.txt"):
        Path(name).write_text("other")
    assert project.run_sweep(project.import_env().Env) == (1, "reused")


HEADER = """
import dataclasses, enum, sys, threading
LOCK = threading.Lock()
Mode = enum.Enum("Mode", "EASY HARD")
MODE, VALUE, HIDDEN_1 = Mode.EASY, 1, 0
@dataclasses.dataclass
class Config:
    scale: float = 1
CONFIG = Config()
def compute_reward():
    with LOCK:
        return (VALUE + get_hidden(1)) * CONFIG.scale * (7 if MODE is Mode.HARD else 1)
def get_hidden(index):
    return getattr(sys.modules[__name__], f"HIDDEN_{index}")
"""


@pytest.mark.parametrize(
    "cell",
    [
        "module.VALUE = 7",
        "module.HIDDEN_1 = 6",
        "module.CONFIG.scale = 7",
        "module.MODE = module.Mode.HARD",
        "module.Env.bonus = 6",
        "SEVEN = 7; module.compute_reward = lambda: SEVEN",
    ],
)
def test_module_changes_in_the_notebook_propagate_to_workers(project, cell):
    project.write_env("reward = compute_reward()", HEADER)
    module, env = project.import_env(), lambda: importlib.import_module("project_env").Env()  # no static reference
    exec(cell, {"__name__": "__main__", "module": module})
    assert project.run_sweep(env) == (7, "trained")
    assert project.run_sweep(env) == (7, "reused")
    project.import_env()
    assert project.run_sweep(env) == (1, "trained")


def test_source_edit_applies_only_after_a_reload(project):
    project.write_env("reward = 1 + compute_reward()", HEADER)
    module = project.import_env()
    project.write_env("reward = 2 + compute_reward()", HEADER.replace("(VALUE +", "(10 * VALUE +"))
    assert project.run_sweep(module.Env) == (2, "trained")
    assert project.run_sweep(importlib.reload(module).Env) == (12, "trained")


def test_unpicklable_changed_global_fails_the_run_with_its_name(project):
    project.write_env("reward = sys.modules[__name__].VALUE[0]", "import sys\nVALUE = [1]")
    project.import_env().VALUE = [2, (letter for letter in "a")]
    with pytest.warns(UserWarning, match="project_env.VALUE differs from its module's source file"):
        assert wb.sweep("dqn", sys.modules["project_env"].Env, **OPTIONS).table().failed[0] == 1


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_env_factory_uses_the_notebooks_registration(project):
    project.write_env("reward = self.reward", "")
    base = project.import_env().Env
    for reward, expected in [(1, "trained"), (1, "reused"), (2, "trained")]:
        gym.register("Project-v0", type("Local", (base,), {"reward": reward, "__module__": "__main__"}))
        assert project.run_sweep(lambda: gym.wrappers.TimeLimit(gym.make("Project-v0"), 5)) == (reward, expected)


def test_library_upgrade_causes_retraining(project, monkeypatch):
    (site := project.directory / "site-packages").mkdir()
    (metadata := site / "project_library.dist-info").mkdir()
    (metadata / "RECORD").write_text("project_library.py,,")
    monkeypatch.syspath_prepend(site)
    project.write_env("from project_library import VALUE as reward")
    for version, expected in [(1, "trained"), (1, "reused"), (2, "trained")]:
        (metadata / "METADATA").write_text(f"Name: project-library\nVersion: {version}")
        (site / "project_library.py").write_text(f"VALUE = {version}" + " " * version)
        if version == 2:
            LocalPool.close(project.pool)  # a real sweep has new workers
        assert project.run_sweep(project.import_env().Env) == (version, expected)


def test_library_patches_propagate_to_workers(project, monkeypatch):
    step = FrozenLakeEnv.step
    with monkeypatch.context() as patch:
        patch.setattr(FrozenLakeEnv, "step", lambda self, action: (step(self, action)[0], 3.0, True, False, {}))
        assert project.run_sweep("FrozenLake-v1") == (3, "trained")
    assert project.run_sweep("FrozenLake-v1") == (0, "trained")


def test_vector_env_subprocesses_get_the_notebook_state_and_report_their_files(project):
    project.write_env("with open('reward.txt') as file: reward = VALUE * int(file.read())", "VALUE = 1")
    module = project.import_env()
    module.VALUE = 10
    env = partial(gym.vector.AsyncVectorEnv, [module.Env])
    for reward in (1, 2):
        Path("reward.txt").write_text(str(reward))
        assert project.run_sweep(env) == (10 * reward, "trained")


@pytest.mark.parametrize(("reward", "directory_count"), [(1, 1), (2, 2)])
def test_checkpoint_resumes_only_with_its_training_data(project, reward, directory_count):
    project.write_env(
        "with open('reward.txt') as file: reward = int(file.read()) / (not is_broken())",
        "def is_broken(): return os.path.exists('broken') and os.path.exists('runs')",  # after the first checkpoint
    )
    env, options = project.import_env().Env, OPTIONS | {"checkpoint_seconds": 0, "evaluations": 2}
    Path("reward.txt").write_text("1")
    Path("broken").touch()
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert (wb.sweep("dqn", env, **options).trials[0].directory / jobs.CHECKPOINT).exists()
    Path("broken").unlink()
    Path("reward.txt").write_text(str(reward))
    assert wb.sweep("dqn", env, **options).trials[0].scores == (reward,) * 3
    assert len(list(Path("runs/sweeps").iterdir())) == directory_count


SCRIPT = """
import dataclasses, sys
from workbench.core.fingerprint import fingerprint
from workbench.core.workers.payloads import pack_object, unpack_object
{imports}
@dataclasses.dataclass
class Config:
    weight: float = {weight}
def compute_loss(value{annotation}):
    class Local:
        size: int = 1
    return Config().weight * mean(TABLE.values()) * Local.size
before = fingerprint(compute_loss)
assert unpack_object(pack_object(compute_loss))(0) == compute_loss(0) == 2 * {weight}
assert fingerprint(compute_loss) == before
print(before)
"""


def test_digests_depend_on_values_and_not_on_line_numbers():
    imports = "from statistics import mean\nTABLE = dict(a=2)"
    if sys.version_info >= (3, 15):
        imports = "lazy " + imports.replace("dict", "frozendict")
    annotation = ": OnlyForTypeCheckers" if sys.version_info >= (3, 14) else ""
    sources = [
        "\n" * line_count + SCRIPT.format(imports=imports, weight=weight, annotation=annotation)
        for line_count, weight in [(0, 0.5), (300, 0.5), (0, 0.25)]
    ]
    program = f"for source in {sources!r}: exec(source, {{'__name__': '__main__'}})"
    first, moved, changed = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert first == moved != changed
