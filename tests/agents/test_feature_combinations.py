"""PQN, Rainbow and TD7 with masks, stacks, hindsight, checkpoints and the replay executor."""

import copy

import pytest

import workbench as wb
from tests.toys import Masked, assert_runs_equal, create_small_run

TD7 = {"target_every": 10, "selection_start": 0, "selection_episodes": 1, "steps_per_collect": 5}
CASES = [
    ("pqn", Masked, {}),
    ("pqn", "workbench/Catch-v0", {"stack": 2}),
    ("rainbow", Masked, {"stack": 2, "target_every": 10}),
    ("rainbow", "workbench/BitFlip-v0", {"hindsight": True, "layer_norm": True}),
    ("td7", "workbench/Maze-v0", {"hindsight": True, "stack": 2, **TD7}),
]


@pytest.mark.parametrize(("algorithm", "env", "settings"), CASES)
def test_a_run_resumes_exactly_and_its_replayed_update_matches_eager(algorithm, env, settings, tmp_path):
    run = create_small_run(algorithm, env, **settings)
    run.train(110, progress=False)
    run.save(tmp_path)
    assert len(run.watch(max_steps=2).readings[0].values) == 2
    loaded, batches = wb.load(tmp_path, env), []
    run.stages.append(lambda ctx: ctx.train_data is not None and batches.append(ctx.train_data))
    run.train(60, progress=False)
    loaded.train(60, progress=False)
    assert_runs_equal(run, loaded)
    assert set(run.describe_executors().executor) == {"cpu_replay"}
    eager = copy.deepcopy(run.agent)
    eager.tape = False
    for _ in range(2):
        actual, expected = run.agent.update(batches[-1]), eager.update(batches[-1])
        for name, value in expected.items():
            assert actual[name] == pytest.approx(value, rel=2e-3, abs=1e-4), name


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("pqn", {"batch_size": 32}),
        ("rainbow", {"atoms": 21, "batch_size": 32}),
        ("td7", {"batch_size": 32, "policy_delay": 1, "updates_per_collect": 16}),
    ],
)
def test_the_probes_pass(algorithm, settings):
    report = wb.check_algorithm(algorithm, hidden=(32,), **settings)
    assert report.passed, report
