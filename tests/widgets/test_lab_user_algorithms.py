"""The Lab with algorithms that a notebook registers."""

import asyncio

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.toys import assert_runs_equal
from tests.user_code import ALGORITHM_SOURCE, OFFLINE_SOURCE, run_cell, save_dataset
from tests.widgets.lab import needs_chromium, open_notebook
from workbench.algorithms.registry import ALGORITHMS

pytestmark = pytest.mark.usefixtures("restore_registry")
SMALL = {"hidden": "8", "batch_size": "8"}


def get_texts(lab):
    return {field["name"]: field["text"] for field in lab.state["fields"]}


def train_from_form(lab, steps, **texts):
    async def train():
        await lab.start(steps)

    for name, text in texts.items():
        lab.edit(name, text)
    asyncio.run(train())
    return lab.runs[-1]


def test_form_has_custom_fields_and_a_stored_run_requires_its_algorithm():
    lab = wb.Lab()
    algorithm = run_cell(ALGORITHM_SOURCE)["algorithm"]
    lab.choose("my-q", "CartPole-v1")
    assert get_texts(lab).items() >= {"activation": "ReLU", "note": "First try", "milestones": "()"}.items()
    texts = {"activation": "tanh", "note": "1.10", "milestones": "5", "scale": "Cosine(1, 2, 20)", "warmup_steps": "10"}
    run = train_from_form(lab, 30, optimizer="AdamConfig(betas=(0.5, 0.9))", **texts, **SMALL)
    expected = {"activation": "Tanh", "note": "1.10", "milestones": (5,), "scale": wb.Cosine(1, 2, 20)}
    assert dict(run.settings).items() >= (expected | {"optimizer": wb.AdamConfig(betas=(0.5, 0.9))}).items()
    repeated = run_cell(code := lab.code())["run"]
    assert_runs_equal(repeated, run)
    assert repeated.settings == run.settings
    lab.close()

    del ALGORITHMS["my-q"]
    lab = wb.Lab()
    assert "defines 'my-q' and calls wb.register_algorithm" in lab.state["runs"][0]["message"]
    assert (lab.runs, lab.code(1), lab.state["skipped"]) == ([], code, [])
    with pytest.raises(ValueError, match="register_algorithm"):
        lab.select(1)
    wb.register_algorithm(algorithm)
    assert_runs_equal(lab.runs[0], repeated)
    assert (lab.state["runs"][0]["message"], lab.state["algorithms"][-1]) == ("", "my-q")


def test_required_field_is_shown_until_it_is_filled():
    run_cell(ALGORITHM_SOURCE.replace('note: str = "First try"', "note: str"))
    lab = wb.Lab("my-q")
    assert get_texts(lab) == {"note": ""}
    assert "note" in lab.state["formError"]
    lab.edit("note", "Yes")
    assert (get_texts(lab)["activation"], lab.state["formError"]) == ("ReLU", "")


def test_offline_algorithm_trains_on_a_dataset_without_an_env(tmp_path):
    run_cell(ALGORITHM_SOURCE + OFFLINE_SOURCE)
    save_dataset(path := tmp_path / "My data.demos")
    lab = wb.Lab("offline-q", "")
    assert next(iter(get_texts(lab))) == "dataset"
    run = train_from_form(lab, 12, dataset=str(path), **SMALL)
    assert (run.agent.updates, lab.state["views"]) == (12, ["Controls", "Buffer"])
    assert_runs_equal(run_cell(lab.code())["run"], run)


@needs_chromium
def test_open_lab_lists_a_new_algorithm_and_its_slider_works(tmp_path):
    cells = ["import workbench as wb\nlab = wb.Lab()\nlab", f"{ALGORITHM_SOURCE}\nprint('registered')"]
    with open_notebook(tmp_path, cells) as lab:
        output = lab.run(0)
        form, dashboard = output.locator(".wb-lab"), output.locator(".wb-dashboard")
        expect(form).to_be_visible()
        expect(lab.run(1)).to_contain_text("registered")
        form.get_by_label("algorithm").select_option("my-q")
        expect(form.get_by_label("activation", exact=True)).to_have_value("ReLU")
        form.get_by_label("steps", exact=True).fill("1e7")
        form.get_by_role("button", name="Start run").click()
        lab.drag(dashboard.get_by_label("scale", exact=True), 0.5)
        expect(dashboard.locator(".wb-mark-label").first).to_contain_text("scale →")
        dashboard.get_by_role("button", name="Stop").click()
        expect(form.locator("pre")).to_contain_text("run.set(scale=")
        lab.assert_page_is_valid()
