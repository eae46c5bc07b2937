import asyncio

import pytest

import workbench as wb
from tests.toys import assert_runs_equal


def execute_code(code):
    exec(code, names := {})
    return names["run"]


def get_field_texts(lab):
    return {field["name"]: field["text"] for field in lab.state["fields"]}


def test_form_shows_presets_and_derived_values():
    lab = wb.Lab("sac", "Pendulum-v1")
    assert (
        get_field_texts(lab).items()
        >= {"hidden": "64, 64", "gamma": "0.98", "priority_beta": "Linear(0.4, 1.0, 100000)"}.items()
    )
    lab.edit("tau", "0.5")
    lab.choose("ppo", "CartPole-v1")
    lab.edit("n_envs", "4")
    assert (get_field_texts(lab)["steps_per_collect"], lab.state["formError"]) == ("256", "")
    lab.choose("ppo", "Cartpole-v1")
    assert "Did you mean: `CartPole`" in lab.state["formError"]


def test_invalid_field_prevents_start():
    lab = wb.Lab()
    lab.edit("gamma", "2")
    assert "gamma=2" in lab.state["formError"]
    with pytest.raises(ValueError, match="gamma=2"):
        lab.start(100)
    assert lab.runs == []


@pytest.mark.parametrize(("text", "shown"), [("true", True), ("Yes", True), ("false", False), ("1 + 1", False)])
def test_checkbox_shows_its_edit_while_another_field_is_invalid(text, shown):
    lab = wb.Lab()
    lab.edit("gamma", "2")
    lab.edit("prioritized", text)
    assert {field["name"]: field["switch"] for field in lab.state["fields"]}["prioritized"] is shown


@pytest.mark.parametrize("ending", ["finishes", "is stopped"])
def test_generated_code_reproduces_a_run_with_slider_changes_between_updates(ending):
    async def run_session():
        lab = wb.Lab("ppo", "CartPole-v1")
        for name, text in {
            "n_envs": "3",
            "steps_per_collect": "10",
            "batch_size": "8",
            "lr": "linear(1e-2, 0, 500)",
        }.items():
            lab.edit(name, text)
        started, (run,) = lab.start("1e2"), lab.runs
        for name, value in (("lr", 0.05), ("epochs", 2)):
            run.advance(None, lambda updates=run.ctx.train_iter: run.ctx.train_iter < updates + 3)
            assert not run.is_at_env_step
            lab._detail.children[0].change(name, value)
            started.pause()
            await asyncio.sleep(0)
            started._run_slice([])
            started.state = "running"
        if ending == "is stopped":
            run.advance(None, lambda: run.is_at_env_step)
            started.stop()
        await started
        if ending == "finishes":
            await lab.train_more(50)
        return lab

    lab = asyncio.run(run_session())
    assert (
        "lr=wb.Linear(0.01, 0.0, 500))\nrun.train(30)\nrun.set(lr=0.05)\nrun.train(30)\nrun.set(epochs=2)" in lab.code()
    )
    assert_runs_equal(execute_code(lab.code()), lab.runs[0])


def test_generated_code_escapes_strings():
    async def run_session():
        lab = wb.Lab()
        lab.edit("device", "cpu'); import os; ('")
        with pytest.raises(ValueError, match="device"):
            lab.start(1)
        lab.edit("device", "'cpu:0'")
        await lab.start(1)
        return lab

    assert execute_code(asyncio.run(run_session()).code()).settings.device == "cpu:0"
