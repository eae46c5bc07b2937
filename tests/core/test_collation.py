import numpy as np
import pytest
import torch

import workbench as wb


def make_records(count=10, **fields):
    return [
        {"obs": np.full((4, 84, 84), index, np.float32), "reward": 1.0, "done": True, **fields}
        for index in range(count)
    ]


class TensorTree:
    """Has keys without being a mapping, as treetensor's containers do."""

    def __init__(self, **fields):
        self.keys, self._fields = fields.keys, fields

    def __getitem__(self, key):
        return self._fields[key]


def test_observations_are_stacked_in_order():
    obs = wb.collate(make_records()).obs
    assert obs.shape == (10, 4, 84, 84)
    assert obs[:, 0, 0, 0].tolist() == list(range(10))


@pytest.mark.parametrize(
    ("action", "shape"),
    [
        (np.array([1]), (10,)),
        (np.array([1], np.int32), (10,)),
        (torch.tensor([1]), (10,)),
        (1, (10,)),
        (np.array([1.0]), (10, 1)),
        (torch.ones(3), (10, 3)),
        (np.ones((1, 2), int), (10, 1, 2)),
    ],
)
def test_actions_are_collated(action, shape):
    for wrap, unwrap in [(lambda a: a, lambda a: a), (lambda a: TensorTree(kind=a), lambda a: a.kind)]:
        collated = unwrap(wb.collate(make_records(action=wrap(action))).action)
        assert collated.shape == shape
        assert (collated == 1).all()


@pytest.mark.parametrize("value", [1.0, np.ones(1), torch.ones(1), np.float32(1)])
def test_scalar_fields_have_one_value_per_record(value):
    names = ("reward", "done", "weight", "value", "adv")
    batch = wb.collate(make_records(**dict.fromkeys(names, value)))
    assert all(batch[name].tolist() == [1] * 10 for name in names)
    assert batch.done.dtype == torch.float32


def test_collation_options():
    assert wb.collate(make_records()).weight is None
    assert wb.collate(make_records(), ignore_done=True).done.tolist() == [0] * 10
    assert wb.collate(make_records(priority_IS=np.ones(1)), priority_weights=True).weight.tolist() == [1] * 10
    assert wb.collate(make_records(reward=[1, 2, 0]), n_step=True).reward.tolist() == [[1] * 10, [2] * 10, [0] * 10]
    assert wb.collate(make_records(reward=np.ones(1)), n_step=True).reward.shape == (1, 10)


def test_one_record_with_one_feature_keeps_both_axes():
    batch = wb.collate(make_records(1, obs=np.array([7.0]), action=np.array([1]), name="x"))
    assert (batch.obs.tolist(), batch.action.tolist(), batch.name.tolist()) == ([[7]], [1], ["x"])


def test_tensors_mixed_with_scalars():
    assert wb.collate([{"x": 1.0}, {"x": torch.tensor(2.0)}]).x.tolist() == [1, 2]


def test_mixed_integers_and_floats_are_promoted():
    assert wb.collate([{"reward": 0}, {"reward": 0.5}]).reward.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("invalid_records", "message"),
    [
        ([], "at least one"),
        ([{"a": 1}, {"b": 1}], "'a', 'b'"),
        ([{"a": 1, "b": 1}, {"a": 1}], "'b'"),
        ([{"a": {"b": 1}}, {"a": 1}], "'a.b'"),
        ([{"a": [1]}, {"a": [1, 2]}], "Cannot stack 'a'"),
    ],
)
def test_errors_name_the_field(invalid_records, message):
    with pytest.raises(ValueError, match=message):
        wb.collate(invalid_records)
