import numpy as np

from workbench.core.array_files import write_arrays


def test_new_file_has_default_permissions_and_replaced_file_keeps_its_mode(tmp_path):
    reference, saved = tmp_path / "usual", tmp_path / "saved"
    reference.touch()
    write_arrays(saved, "test", 1, {}, {"a": np.zeros(1)})
    assert saved.stat().st_mode == reference.stat().st_mode
    saved.chmod(0o640)
    write_arrays(saved, "test", 1, {}, {"a": np.ones(1)})
    assert saved.stat().st_mode & 0o777 == 0o640
