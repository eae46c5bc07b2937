import copy

import numpy as np
import pytest
import torch

import workbench as wb


@pytest.fixture
def batch():
    return wb.Batch(a=[1, 2, 3], b={"c": np.arange(6.0).reshape(3, 2)}, pair=(np.arange(3), np.ones(3)))


def test_index_applies_to_every_leaf(batch):
    assert batch[[2, 0]] == {"a": [3, 1], "b": {"c": [[4, 5], [0, 1]]}, "pair": ([2, 0], [1, 1])}
    assert batch[1].b.c.tolist() == [2, 3]
    batch[0] = batch[2]
    assert batch.a.tolist() == [3, 2, 3]
    assert (len(batch), list(batch)) == (3, ["a", "b", "pair"])


def test_cat_and_stack(batch):
    assert wb.Batch.cat([batch[:1], batch[1:]]) == batch
    assert wb.Batch.stack([batch[0], batch[1], batch[2]]) == batch
    assert wb.Batch.cat([batch.to("cpu")] * 2).a.tolist() == [1, 2, 3, 1, 2, 3]
    with pytest.raises(ValueError, match="fields differ"):
        wb.Batch.cat([batch, wb.Batch(a=[1])])


def test_to_converts_numeric_leaves_and_keeps_objects(batch):
    batch.name = ["x", "y", "z"]
    moved = batch[::-1].to("cpu")
    assert torch.equal(moved.a, torch.tensor([3, 2, 1]))
    assert moved.name.tolist() == ["z", "y", "x"]


def test_copies_and_errors(batch):
    assert copy.deepcopy(batch) == batch
    with pytest.raises(AttributeError, match="no field 'z'"):
        _ = batch.z
    with pytest.raises(ValueError, match="a has 1, b has 2"):
        len(wb.Batch(a=[1], b=[1, 2]))
