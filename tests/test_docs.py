"""The manual and the notebooks' text, against the product. docs/development.md has the conventions."""

import ast
import asyncio
import dataclasses
import inspect
import json
import re
import shlex
from functools import reduce
from itertools import pairwise
from pathlib import Path

import pytest

import workbench as wb
from tests.studies.pools import InProcessPool
from workbench import cli
from workbench.algorithms.registry import BUILT_IN
from workbench.studies import grid, sweeping

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def read_cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == kind]


def read_text(path):
    if path.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in read_cells(path, "markdown"))
    return path.read_text(encoding="utf-8")


def find_links(path):
    return re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)"\s]+)', BLOCK.sub("", read_text(path)))


@pytest.fixture
def short_training(monkeypatch):
    """All that differs from what a reader runs.

    A run trains for 200 steps beyond its warm-up or, with PPO, its first rollout. A sweep has one seed and 600 steps,
    and is trained in this process, whatever its backend.
    """

    def limit_steps(method):
        def call_with_limit(run, steps, progress=True):
            warm_up = getattr(run.settings, "warmup_steps", 1000)
            return method(run, min(steps, max(warm_up - run.steps, 0) + 200), progress)

        return call_with_limit

    def plan_study(template, axes, seeds, output_directory):
        return grid.plan_study(
            dataclasses.replace(template, evaluation_steps=(0, 600), episodes=1), axes, 1, output_directory
        )

    monkeypatch.setattr(wb.Run, "train", limit_steps(wb.Run.train))
    monkeypatch.setattr(wb.Run, "start", limit_steps(wb.Run.start))
    monkeypatch.setattr(sweeping, "plan_study", plan_study)
    monkeypatch.setattr(sweeping, "_create_pool", lambda *_: InProcessPool())


async def run_python(path, first_line, source, names):
    """Statement by statement, with the page's own line numbers in a traceback."""
    lines = [""] * first_line + source.splitlines()
    for statement in ast.parse("\n".join(lines)).body:
        _, has_expected_value, value = lines[statement.end_lineno - 1].partition("  # gives ")
        tree, mode = (
            (ast.Expression(statement.value), "eval") if has_expected_value else (ast.Module([statement], []), "exec")
        )
        result = eval(compile(tree, path, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(result):
            result = await result
        if has_expected_value:
            assert repr(result) == value


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "workbench":
        assert cli.main([*words, "--copy-only"] if words[0] == "lab" else words) == 0
    elif program == "make":
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


@parametrize_paths([page for page in PAGES if BLOCK.search(read_text(page))])
@pytest.mark.filterwarnings("error::UserWarning")  # a sweep only warns of a run that failed
def test_page_code_runs(path, tmp_path, monkeypatch, short_training):
    monkeypatch.chdir(tmp_path)
    text, names = read_text(path), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, source = block.groups()
        if language == "python":
            asyncio.run(run_python(path, text.count("\n", 0, block.start(2)), source, names))
        elif language == "sh":
            for line in source.splitlines():
                run_command(line)
        elif language == "yaml":
            name = source.splitlines()[0].removeprefix("# ")
            assert any(name in later for _, later in BLOCK.findall(text, block.end())), f"nothing reads {name}"
            Path(name).write_text(source)
        else:
            assert language == "text"


@parametrize_paths(PAGES + NOTEBOOKS)
def test_links_resolve(path):
    for link in find_links(path):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read_text(target)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", item).lower().replace(" ", "-") for item in headings], link


@parametrize_paths(PAGES + NOTEBOOKS)
def test_documented_names_exist(path):
    for name in re.findall(r"\bwb((?:\.\w+)+)", read_text(path)):
        reduce(getattr, name[1:].split("."), wb)


def test_every_setting_is_documented():
    described = "".join(read_text(ROOT / f"docs/{page}.md") for page in ("training", "planning", "cloning"))
    settings = {name for algorithm in BUILT_IN for name in algorithm.settings_class.model_fields}
    assert {name for name in settings if f"`{name}`" not in described} == set()


def test_readme_links_to_every_page_and_notebook():
    assert {*PAGES[1:], *NOTEBOOKS} <= {ROOT / link for link in find_links(PAGES[0])}


def test_notebooks_are_numbered_and_linked():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, len(NOTEBOOKS) + 1))
    for notebook, following in pairwise(NOTEBOOKS):
        assert f"({following.name})" in "".join(read_cells(notebook, "markdown")[-1]["source"]), notebook.name


@parametrize_paths(NOTEBOOKS)
def test_notebook_shows_its_figures_without_a_kernel(path):
    code = read_cells(path, "code")
    assert all(cell["execution_count"] for cell in code), "run `make notebooks`"
    shown = [output["data"] for cell in code for output in cell["outputs"] if "data" in output]
    assert not any("widget-view" in kind for data in shown for kind in data)
    widgets = [data for data in shown if hasattr(wb.widgets, "".join(data["text/plain"]).partition("(")[0])]
    assert widgets and all("image/png" in data for data in widgets)
