import numpy as np
import pytest

import workbench as wb


def test_push_update_and_delete_match_a_dict():
    rng, buffer, model = np.random.default_rng(0), wb.DequeBuffer(6, seed=0), {}
    for step in range(500):
        record_id = int(rng.integers(max(model, default=0) - 8, max(model, default=0) + 2))
        match rng.integers(4):
            case 0:
                buffer.delete([record_id, record_id - 2])
                model = {key: value for key, value in model.items() if key not in (record_id, record_id - 2)}
            case 1:
                assert buffer.update(record_id, data=-step) == (record_id in model)
                model |= {record_id: -step} if record_id in model else {}
            case _:
                model[buffer.push(step).id] = step
                model = dict(list(model.items())[-6:])
        assert [(record.id, record.data) for record in buffer] == list(model.items())
        if model:
            assert {record.id for record in buffer.sample(len(model))} == set(model)


def test_group_and_sample_groups():
    buffer = wb.DequeBuffer(20, seed=0)
    for step in range(8):
        buffer.push(step, {"env": "long" if step % 4 else "short"})
    assert [record.data for record in buffer.group("env")["short"]] == [0, 4]
    slices = buffer.sample_groups(100, "env", length=4, replace=True)
    assert {tuple(record.data for record in records) for records in slices} == {
        (1, 2, 3, 5),
        (2, 3, 5, 6),
        (3, 5, 6, 7),
    }
    with pytest.raises(ValueError, match="Cannot draw 3 from 2"):
        buffer.sample_groups(3, "env")


def test_update_keeps_omitted_fields():
    buffer = wb.DequeBuffer(2)
    record = buffer.push("data", {"a": 1})
    buffer.update(record.id, meta={"b": 2})
    assert (buffer.get(record.id).data, buffer.get(record.id).meta) == ("data", {"b": 2})
