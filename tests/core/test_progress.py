import io
import sys

import pytest
import tqdm

from workbench.core.progress import create_progress_bar


@pytest.mark.parametrize(("is_terminal", "expected_refreshes"), [(False, range(3, 7)), (True, range(100, 300))])
def test_redirected_bar_refreshes_once_a_minute(monkeypatch, is_terminal, expected_refreshes):
    stream, seconds = io.StringIO(), [0]
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(tqdm.std, "time", lambda: seconds[0])
    with create_progress_bar(total=200) as bar:
        for seconds[0] in range(1, 201):
            bar.update()
    assert stream.getvalue().count("\r") in expected_refreshes
    assert "200/200" in stream.getvalue()
