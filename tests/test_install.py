import contextvars
import gc
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import numba
import pytest

import workbench as wb
from workbench.cli import main
from workbench.core.extras import EXTRAS
from workbench.core.jit import before_compiling, kernel
from workbench.core.yaml_files import read_yaml

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OPTIONAL = PYPROJECT["project"]["optional-dependencies"]


def test_wheel_contains_every_package_and_file():
    setuptools = PYPROJECT["tool"]["setuptools"]
    for path in ROOT.glob("workbench/**/[!.]*.*"):
        if "__pycache__" not in path.parts:
            package = ".".join(path.parent.relative_to(ROOT).parts)
            assert package in setuptools["packages"]
            assert any(map(path.match, ["*.py", *setuptools["package-data"].get(package, ())])), path


def test_conda_requirements_match_pip():
    theirs = {"matplotlib-base": "matplotlib", "python-xxhash": "xxhash", "pytorch": "torch"}
    listed = [one for one in read_yaml(ROOT / "environment.yml")["dependencies"] if isinstance(one, str)]
    conda = {re.sub(r"^[\w-]+", lambda name: theirs.get(name[0], name[0]), one) for one in listed}
    pip = {*PYPROJECT["project"]["dependencies"], *OPTIONAL["lab"], f"python{PYPROJECT['project']['requires-python']}"}
    assert conda ^ pip == {"pip", "pygame-ce>=2.4"}


def test_every_user_extra_has_an_error_message():
    assert EXTRAS.keys() == OPTIONAL.keys() - {"dev", "peers"}


def generate_requires_dist():
    """The metadata of a fresh install. That of an editable one is stale once pyproject.toml changes."""
    yield from PYPROJECT["project"]["dependencies"]
    for name, requirements in OPTIONAL.items():
        for line in requirements:
            yield f'{line}{" and" if ";" in line else ";"} extra == "{name}"'


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("box2d", lambda: wb.experiment("dqn", "LunarLander-v3")),
        ("box2d", lambda: wb.experiment("dqn", lambda: gym.make("LunarLander-v3"))),
        ("mujoco", lambda: wb.experiment("sac", "HalfCheetah-v5")),
        ("atari", lambda: wb.experiment("ppo", "ALE/Pong-v5")),
        ("robotics", lambda: wb.experiment("sac", "FetchReach-v99")),
        ("minari", lambda: wb.load_demonstrations("mine/walk-v0")),
        ("openspiel", lambda: wb.OpenSpielGame("hex(board_size=2)")),
        ("ray", lambda: wb.sweep("dqn", "CartPole-v1", steps=9, backend="ray", folder="s", progress=False)),
        ("tensorboard", lambda: wb.History().to_tensorboard("logs")),
        ("lab", lambda: main(["lab", "--traceback"])),
    ],
)
def test_missing_extra_names_its_install_command(monkeypatch, tmp_path, extra, use):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", "/my envs/python")
    monkeypatch.setattr(metadata, "requires", lambda name: list(generate_requires_dist()))
    for module in [name for name in sys.modules if name.startswith(("gymnasium.envs.box2d", "gymnasium.envs.mujoco"))]:
        monkeypatch.delitem(sys.modules, module)
    for module in EXTRAS[extra].modules:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"needs the {extra} extra") as caught:
        use()
    words = shlex.shlex(str(caught.value).partition("with: ")[2], posix=True, punctuation_chars=True)
    expected = [line.partition(";")[0] for line in OPTIONAL[extra]]
    assert list(words) == ["/my envs/python", "-m", "pip", "install", *expected]


def test_missing_module_of_an_env_is_not_attributed_to_an_extra():
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'not_installed'"):
        wb.experiment("dqn", "not_installed:Mine-v0")


def test_kernels_run_without_a_writable_cache_directory(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    assert kernel(lambda number: number + 1)(2) == 3


def test_kernel_cache_is_keyed_by_its_compilation_inputs(tmp_path):
    (tmp_path / "mine.py").write_text("def twice(number): return number + number")
    twice, waits = runpy.run_path(str(tmp_path / "mine.py"))["twice"], []
    twice.__module__ = "builtins"  # numba imports the module of what it loads
    context = contextvars.copy_context()
    context.run(before_compiling.set, lambda: waits.append(1))
    assert [context.run(kernel(twice), number) for number in (1, 0.25, 1, 0.25)] == [2, 0.5, 2, 0.5]
    assert len(waits) == 2
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())  # as when two processes pick the same name
    assert (context.run(kernel(twice), 0.25), len(waits)) == (0.5, 3)


def test_run_reports_kernel_compilation(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def one(): return 1")
    one = kernel(runpy.run_path(str(tmp_path / "mine.py"))["one"])
    run = wb.experiment("dqn", "CartPole-v1")
    run.stages.append(lambda ctx: one())
    run.train(8)
    *earlier, last = capsys.readouterr().err.split("\r")
    assert any("compiling" in line for line in earlier) and "compiling" not in last


def test_imports_are_lazy():
    program = """
import json, sys
import workbench as wb, gymnasium as gym
gym.make("workbench/BitFlip-v0")
at_first = list(sys.modules)
run = wb.experiment("sac", "Pendulum-v1", warmup_steps=0, batch_size=4)
run.train(4)
assert len(run.history.tables["updates"])
print(json.dumps([at_first, list(sys.modules)]))
"""
    for _ in range(3):  # numba's compiler imports scipy.linalg, so the kernels must be on disk first
        done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        at_first, after_an_update = map(set, json.loads(done.stdout))
        if "scipy.linalg" not in after_an_update:
            break
    unneeded = {"pandas", "matplotlib", "scipy.linalg", "google.protobuf", "ruamel.yaml", "joblib", "ipywidgets"}
    unneeded |= {"pygame", "torch._dynamo", "workbench.studies"}
    assert not at_first & {*unneeded, "torch", "numba", "pydantic", "scipy", "PIL"}
    assert not after_an_update & unneeded


@pytest.mark.parametrize("collecting", [False, True])
def test_import_restores_the_garbage_collector_state(collecting):
    before = gc.get_freeze_count()
    (gc.enable if collecting else gc.disable)()
    try:
        wb.__getattr__("Batch")
        assert (gc.isenabled(), gc.get_freeze_count()) == (collecting, before)
    finally:
        gc.enable()


def test_make_rejects_an_old_python_before_building(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 18)")
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    command = ["env", f"PYTHONPATH={tmp_path}", "make", "-f", ROOT / "Makefile", "lab", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.14 or newer" in done.stderr and "is 3.9." in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_make_rebuilds_only_a_venv_of_another_interpreter(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / ".python-version").write_text("3.99")
    # Stands for the pinned interpreter, and skips the slow installation of pip.
    (pinned := tmp_path / "bin/python3.99").write_text(
        f'#!/bin/sh\n[ "$1" = -m ] && set -- "$@" --without-pip\nexec {sys.executable} "$@"\n'
    )
    pinned.chmod(0o755)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to("/bin/echo")
    environment = {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}
    for is_kept in (False, True):
        (tmp_path / ".venv/marker").touch()
        subprocess.run(["make", "-f", ROOT / "Makefile", ".venv/pyvenv.cfg"], cwd=tmp_path, env=environment, check=True)
        assert (tmp_path / ".venv/marker").exists() == is_kept
        assert (tmp_path / ".venv/bin/python").resolve() == Path(sys.executable).resolve()
