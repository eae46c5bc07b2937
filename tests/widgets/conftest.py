import pytest

from workbench.widgets import lab_store


@pytest.fixture(autouse=True)
def isolate_lab_directory(tmp_path, monkeypatch):
    """The Lab's default `output_directory` is relative to the working directory."""
    monkeypatch.chdir(tmp_path)
    yield
    for store in list(lab_store._stores.values()):
        store.close()
