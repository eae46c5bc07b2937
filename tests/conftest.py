import os
import signal
import sys
from unittest.mock import patch

import pytest

SCHEDULED_FIRST = (
    # Each compiles other kernels, so that two workers with a cold cache do not compile the same ones.
    *("nets/test_lowering.py", "replay/test_buffer.py", "search/test_mcts.py"),
    # These take longest. At the end of the queue they would leave one worker idle.
    *("*.ipynb", "*_in_jupyterlab.py", "test_lab_user_algorithms.py", "studies/*.py", "test_checkpoint*.py"),
)


def pytest_configure(config):
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    config.option.loadscopereorder = False  # xdist would sort the files by their number of tests
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a shell's background job
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Every kernel, server and worker that a test starts would compile its imports again.
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(config.rootpath / ".bytecode_cache")
        sys.dont_write_bytecode = False
    import torch

    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    def get_rank(path):
        return [*map(path.match, SCHEDULED_FIRST), True].index(True)

    ranks = {path: get_rank(path) for path in {item.path for item in items}}
    items.sort(key=lambda item: ranks[item.path])


@pytest.fixture
def restore_registry():
    from workbench.algorithms.registry import ALGORITHMS

    with patch.dict(ALGORITHMS):
        yield
