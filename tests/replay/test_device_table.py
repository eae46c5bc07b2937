"""Sampling from a device's copy of the observations equals sampling from the host's."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.simulated_cuda import NEEDS_CUDA
from workbench.core.batch import iterate_leaves
from workbench.execution.tensors import as_arrays


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("buffer_class", [wb.ReplayBuffer, wb.PrioritizedReplayBuffer])
@pytest.mark.parametrize(("stack", "n_step", "side"), [(1, 1, 3), (3, 2, 40)])
def test_samples_equal_the_hosts_across_wraps_and_promotions(device, buffer_class, stack, n_step, side):
    rng = np.random.default_rng(0)
    mirrored, plain = (buffer_class(22, stack=stack, n_envs=2, seed=1) for _ in range(2))
    mirrored.copy_to_device(device)

    def create_obs(step):
        position = rng.standard_normal(2) if step > 50 else rng.integers(9, size=2)  # promotes int64 to float64
        return {"image": rng.integers(256, size=(2, side, side), dtype=np.uint8), "parts": (position, position > 1)}

    obs = create_obs(0)
    for step in range(90):
        next_obs, terminated = create_obs(step), rng.random(2) < 0.2
        for buffer in (mirrored, plain):
            buffer.add(obs, np.zeros(2, int), np.ones(2), next_obs, terminated)
        obs = next_obs
        if step > 3 and step not in range(20, 40) and rng.random() < 0.5:  # the gap overwrites the whole ring
            actual, expected = mirrored.sample(16, n_step), plain.sample(16, n_step)
            assert all(torch.is_tensor(leaf) for _, leaf in iterate_leaves((actual.obs, actual.next_obs)))
            assert as_arrays(actual) == expected
