import numpy as np
import pytest
import torch

import workbench as wb


def test_transform_is_odd():
    assert wb.scalar_transform(-3.0) == pytest.approx(-1.003)
    assert wb.scalar_transform(torch.tensor([-3.0, 0, 3])).tolist() == pytest.approx([-1.003, 0, 1.003])


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_inverse_is_accurate_in_float32(convert):
    small, wide = np.linspace(0, 1, 10_001, dtype=np.float32), np.geomspace(1e-20, 1e6, 500, dtype=np.float32)
    restored = wb.inverse_scalar_transform(wb.scalar_transform(convert(small)))
    assert restored.dtype == convert(small).dtype and abs(np.asarray(restored) - small).max() < 7.6e-7
    assert np.asarray(wb.inverse_scalar_transform(wb.scalar_transform(convert(-wide)))) / -wide == pytest.approx(
        1, abs=2e-6
    )


def test_values_are_split_between_the_nearest_bins():
    assert wb.Support(2).encode(wb.inverse_scalar_transform(np.array([2.0, 9.0]))) == pytest.approx(np.eye(5)[[4, 4]])
    assert wb.Support(1, 3, low=0, transform=False).encode(0.2) == pytest.approx([0.6, 0.4, 0])
    assert wb.Support(300).bins == 601


@pytest.mark.parametrize("support", [wb.Support(300), wb.Support(15, 31), wb.Support(8, 4, low=-1, transform=False)])
def test_decoding_is_the_inverse_transform_of_the_mean_bin(support):
    logits = 4 * torch.randn(7, 3, support.bins, generator=torch.Generator().manual_seed(0))
    mean = logits.double().softmax(2) @ torch.linspace(support.low, support.limit, support.bins, dtype=torch.float64)
    expected = wb.inverse_scalar_transform(mean) if support.transform else mean
    assert support.decode(logits).numpy() == pytest.approx(expected.numpy(), rel=2e-5, abs=1e-4)
    values = torch.linspace(*support.range, 9)
    assert support.decode(support.encode(values).log()).numpy() == pytest.approx(values.numpy(), rel=1e-5, abs=1e-4)


def test_invalid_input_raises():
    with pytest.raises(wb.NonFiniteError):
        wb.Support(2).encode([np.nan])
    with pytest.raises(ValueError, match="5 bins"):
        wb.Support(2).decode(np.zeros((5, 4)))
    with pytest.raises(ValueError, match="higher limit"):
        wb.Support(-2)
