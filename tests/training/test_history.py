import copy
import gc
import pickle
import tempfile
import tracemalloc
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run
from workbench.plots.curves import Curves
from workbench.training.history import table as tables
from workbench.training.history.table import Table


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(tables, "_ROWS_IN_MEMORY", 7)


def fill(table, count):
    """Columns that are always there, that come and go, that end early and that begin late."""
    rng, rows = np.random.default_rng(0), []
    for step in range(len(table), len(table) + count):
        present = {"always": True, "some": rng.random() < 0.5, "early": step < 11, "late": step > 30}
        rows.append({"step": 3 * step} | {name: rng.random() for name in present if present[name]})
        table.append(3 * step, {name: value for name, value in rows[-1].items() if name != "step"})
    return pd.DataFrame(rows)


def test_every_row_range_reads_back_unchanged(short_blocks):
    table = Table()
    expected = fill(table, 45)
    assert table.frame().equals(expected)
    for start, stop in combinations_with_replacement([0, 1, 7, 8, 9, 16, 30, 39, 40, 41, 45, 46], 2):
        assert table.steps(start, stop).tolist() == expected.step[start:stop].tolist()
        for name in table.names:
            assert np.array_equal(table.column(name, start, stop), expected[name][start:stop], equal_nan=True)


@pytest.mark.parametrize("copy_table", [copy.copy, copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_copy_has_all_rows_and_is_independent(short_blocks, copy_table):
    table = Table()
    before = fill(table, 40)
    duplicate = copy_table(table)
    table.append(999, {"always": 1})
    del table
    gc.collect()
    more = fill(duplicate, 20)
    assert duplicate.frame().equals(pd.concat([before, more], ignore_index=True))


def test_run_with_spilled_rows_resumes_exactly(short_blocks, tmp_path):
    run = create_small_run("dqn")
    run.train(100, progress=False)
    run.save(tmp_path)
    loaded = wb.load(tmp_path)
    for item in (run, loaded):
        item.train(50, progress=False)
    assert len(loaded.history.updates) == loaded.ctx.train_iter > 50
    assert_runs_equal(run, loaded)


def test_rows_stay_in_memory_when_the_disk_is_full(short_blocks, monkeypatch, tmp_path):
    table = Table()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "later"))
    first = fill(table, 20)
    (tmp_path / "later").mkdir()
    assert pd.concat([first, fill(table, 40)], ignore_index=True).equals(table.frame())


def test_memory_is_bounded_while_rows_are_added_and_plotted(monkeypatch):
    monkeypatch.setattr(tables, "_ROWS_IN_MEMORY", 2000)
    history, row = wb.History(), dict.fromkeys("abcd", 1.0)
    curves = Curves(history)
    tracemalloc.start()
    for step in range(60_000):  # 2.4 MB of rows
        history.tables["updates"].append(step, row)
        if step % 999 == 0:
            curves.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert history.updates.sum().tolist() == [sum(range(60_000)), *[60_000] * 4]


def test_metric_named_step_is_preserved():
    ctx = wb.Context(env_step=7)
    ctx.log(step=0.5)
    assert ctx.history.logs.to_dict("list") == {"step": [7], "step_value": [0.5]}
