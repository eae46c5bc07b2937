import copy
import tracemalloc

import numpy as np

from workbench.core.batch import Batch
from workbench.envs.pages import Pages


def page(number):
    stretch = Batch(move=(np.full((128, 8), number), np.full((128, 8, 2), number / 2, np.float32)))
    return {"actions": [stretch, stretch[: 1 + number % 2]], "obs": f"{number:032}"}


def test_pages_spill_to_disk_and_read_back():
    tracemalloc.start()
    pages = Pages(page(2 * number) for number in range(500))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    pages.append(None)
    pages.append(page(7))
    assert held < 500_000
    assert copy.deepcopy(pages).read() == [*(page(2 * number) for number in range(500)), None, page(7)]
