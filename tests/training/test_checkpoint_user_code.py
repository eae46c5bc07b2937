"""The state of users' functions is restored or refused by name, and a run without its code still evaluates."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run, flatten_weights
from workbench.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STAGE_SOURCE = """
call_count, visits, SCALE, TOKEN = 0, Counter(), 1.0, "secret-token"
rng = np.random.default_rng(0)

def count_call():
    global call_count
    call_count += 1

def stage(ctx):
    count_call()
    visits[int(rng.integers(3))] += 1
    ctx.log(value=SCALE * call_count + visits[0] + len(TOKEN))
"""


def create_closure_stage():
    call_count, steps, model = 0, [], nn.Linear(1, 1)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def stage(ctx):
        nonlocal call_count
        call_count += 1
        steps.append(ctx.env_step)
        optimizer.zero_grad(), model(torch.ones(1)).square().backward(), optimizer.step()
        ctx.log(value=call_count + sum(steps) + model.bias.item())

    return stage


def create_argument_stage():
    def stage(ctx, totals, counts={}):  # noqa: B006
        totals += ctx.env_step
        counts["calls"] = counts.get("calls", 0) + 1
        stage.attribute += 2
        ctx.log(value=totals[0] + counts["calls"] + stage.attribute)

    stage.attribute = 0
    return partial(stage, totals=np.zeros(1))


def create_notebook_stage():
    namespace = {"__name__": "__main__", "Counter": Counter, "np": np}
    exec(STAGE_SOURCE, namespace)
    return namespace["stage"]


def create_run(stage, steps=0, **settings):
    run = create_small_run("dqn", **settings)
    run.stages.append(stage)
    run.train(steps, progress=False)
    return run


def compute_scaled_loss(agent, batch, coef=1.0, kind="huber"):
    return coef * wb.dqn_loss(agent, batch)[0]


@pytest.mark.parametrize("create_stage", [create_closure_stage, create_argument_stage, create_notebook_stage])
def test_function_state_resumes_exactly(tmp_path, create_stage):
    create_run(create_stage(), 40).save(tmp_path)
    (resumed := create_run(create_stage())).restore(tmp_path)
    resumed.train(20, progress=False)
    assert resumed.history.logs.equals(create_run(create_stage(), 60).history.logs)


def test_shared_globals_are_neither_reverted_nor_leaked(tmp_path):
    create_run(create_notebook_stage(), 40).save(tmp_path)
    assert b"secret-token" not in (tmp_path / "run.checkpoint").read_bytes()
    stage = create_notebook_stage()
    stage.__globals__.update(SCALE=5.0, visits=Counter(mine=1))
    with pytest.warns(UserWarning, match=r"stages\[2\].SCALE, stages\[2\].visits had another value"):
        create_run(stage).restore(tmp_path)
    assert [stage.__globals__[name] for name in ("SCALE", "visits", "call_count")] == [5.0, {"mine": 1}, 20]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"coef": 100.0, "kind": "huber"}, "agent.loss.coef was 2.0, and here it is 100.0"),
        ({"coef": 2.0, "kind": "square"}, "agent.loss.kind was another string, and here it is 'square'"),
        ({"coef": 2.0}, "binds the argument kind"),
    ],
)
def test_mismatched_bound_arguments_are_rejected_by_name(tmp_path, arguments, message):
    create_small_run("dqn", loss=partial(compute_scaled_loss, coef=2.0, kind="huber")).save(tmp_path)
    with pytest.raises(ValueError, match=message):
        wb.load(tmp_path, loss=partial(compute_scaled_loss, **arguments))
    assert wb.load(tmp_path, loss=partial(compute_scaled_loss, kind="huber", coef=2)).steps == 0


class BufferStage:
    def __init__(self, buffer):
        self.buffer = buffer

    def __call__(self, ctx):
        ctx.log(size=len(self.buffer))


class Squared(wb.Linear):
    def __call__(self, step):
        return super().__call__(step) ** 2


CUSTOMIZATIONS = {
    "appended stage": lambda run: run.stages.append(create_closure_stage()),
    "first stage holds the buffer": lambda run: run.stages.insert(0, BufferStage(run.buffer)),
    "assigned schedule": lambda run: setattr(run.agent, "lr", lambda step: 1e-2 / (1 + step)),
    "schedule setting": lambda run: run.set(epsilon=Squared(1, 0, 100)),
}


@pytest.mark.parametrize("name", CUSTOMIZATIONS)
def test_run_without_its_training_code_evaluates_but_does_not_train(tmp_path, capsys, name):
    CUSTOMIZATIONS[name](run := create_small_run("dqn"))
    run.train(60, progress=False)
    run.save(tmp_path)
    loaded, expected = wb.load(tmp_path), run.evaluate(3).returns.tolist()
    for action in (lambda: loaded.train(10, progress=False), lambda: loaded.save(tmp_path)):
        with pytest.raises(ValueError, match=r"not trained or saved without .*run.restore"):
            action()
    assert_runs_equal(loaded, run)
    assert main(["evaluate", str(tmp_path), "--episodes", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == loaded.evaluate(3).returns.tolist() == expected

    CUSTOMIZATIONS[name](loaded)
    loaded.restore(tmp_path)
    for current_run in (run, loaded):
        current_run.train(20, progress=False)
    assert_runs_equal(loaded, run)


def test_load_accepts_a_custom_schedule(tmp_path):
    run = create_small_run("dqn", lr=Squared(0.1, 0.01, 100))
    run.train(40, progress=False)
    run.save(tmp_path)
    loaded = wb.load(tmp_path, lr=Squared(0.1, 0.01, 100))
    for current_run in (run, loaded):
        current_run.train(20, progress=False)
    assert_runs_equal(loaded, run)


def test_evaluation_needs_no_loss_or_hindsight(tmp_path):
    env = wb.BitFlip()
    run = create_small_run(
        "dqn", "workbench/BitFlip-v0", loss=compute_scaled_loss, hindsight=wb.Hindsight(env.compute_reward)
    )
    run.train(60, progress=False)
    run.save(tmp_path)
    loaded = wb.load(tmp_path, replay=False)
    assert torch.equal(flatten_weights(loaded), flatten_weights(run))
    with pytest.raises(ValueError, match=r"without agent.loss \(compute_scaled_loss\).*loss=\.\.\., hindsight=\.\.\."):
        loaded.train(1, progress=False)
