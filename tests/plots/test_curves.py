import numpy as np
import pytest

import workbench as wb
from workbench.plots.curves import Curves
from workbench.training.history.history import Change


def test_incremental_reads_match_the_binned_means():
    rng, history = np.random.default_rng(0), wb.History()
    curves = Curves(history)
    for step in range(1, 5000):
        history.tables["updates"].append(step, {"loss": rng.random(), **({"late": 1.0} if step > 4000 else {})})
        if rng.random() < 0.01:
            curves.read()
    expected = history.updates.groupby(history.updates.step // 16).mean()
    actual = curves.read()
    assert np.array(actual["loss"]) == pytest.approx(expected[["step", "loss"]].T.to_numpy())
    assert actual["late"][0].min() > 4000


def test_figure_has_the_curve_and_change_markers_and_escapes_names():
    history = wb.History()
    for step, value in [(10, 1.0), (20, 5.0)]:
        history.tables["episodes"].append(step, {"return": value, "length": 10})
        history.tables["logs"].append(step, {r"$\bad{$": value, "return": -value})
    history.changed.append(Change(15, "lr", 0.1, 0.2))
    figure = wb.plots.learning_curves(history)
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[10, 1], [20, 5]]
    assert figure.axes[0].texts[0].get_text() == " lr → 0.2"
    assert figure.axes[-1].get_title("left") == "return (logs)"
    assert figure._repr_png_().startswith(b"\x89PNG")
