from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("data_format", "library"), [("hdf5", "h5py"), ("arrow", "pyarrow"), ("parquet", "pyarrow")])
def test_memory_check_counts_decoded_frames(tmp_path, monkeypatch, data_format, library):
    minari = pytest.importorskip("minari")
    pytest.importorskip(library)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": [False] * 9, "truncations": [False] * 8 + [True]}
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"camera": np.full((10, 500, 400, 3), 9, np.uint8)},  # 6 MB
            actions=np.arange(9) % 2,
            rewards=[float(index)] * 9,
            infos={"action_mask": np.ones((10, 2), np.int8)},
            **flags,
        )
        for index in range(2)
    ]
    dataset = minari.create_dataset_from_buffers(
        "frames-v0",
        episodes,
        observation_space=spaces.Dict(camera=spaces.Box(0, 255, (500, 400, 3), np.uint8)),
        action_space=spaces.Discrete(2),
        data_format=data_format,
    )
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=15e6))
    for source in ("frames-v0", dataset):
        with pytest.raises(wb.FileFormatError, match=r"needs 24\.00 MB"):
            wb.load_demonstrations(source)
    subset = wb.load_demonstrations(minari.MinariDataset(dataset.storage, np.array([1])))
    assert (subset.returns.tolist(), subset.endings.tolist(), subset.masks.sum()) == ([9], [2], 18)
    assert (subset.observations.camera == 9).all()
