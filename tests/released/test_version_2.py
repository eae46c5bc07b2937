"""Files in format version 2 act and resume as they did when they were saved."""

import json
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.released import scenarios

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:The run was saved with")
DIRECTORY = Path(__file__).with_name("version-2")
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", [name for name in EXPECTED if name in scenarios.RUN_FACTORIES])
def test_loaded_checkpoint_resumes(name):
    for key, actual in scenarios.resume_training(wb.load(DIRECTORY / name)).items():
        np.testing.assert_allclose(actual, EXPECTED[name]["resumed"][key], rtol=1e-3, atol=1e-5, err_msg=key)


def test_policy_acts():
    run = wb.Run(wb.Policy.load(DIRECTORY / "recurrent.policy"), [])
    actual = scenarios.get_outputs(run, scenarios.POLICY_ENVS["recurrent"])
    np.testing.assert_allclose(actual, EXPECTED["recurrent.policy"]["outputs"], rtol=1e-4, atol=1e-5)
