"""Files that release 0.3.0 saved act and resume as they did in that release."""

import json
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.released import scenarios

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:The run was saved with")
DIRECTORY = Path(__file__).with_name("version-1")
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def assert_matches_release(run, name):
    np.testing.assert_allclose(scenarios.get_outputs(run), EXPECTED[name]["outputs"], rtol=1e-4, atol=1e-5)
    for key, actual in scenarios.resume_training(run).items():
        np.testing.assert_allclose(actual, EXPECTED[name]["resumed"][key], rtol=1e-3, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", [name for name in scenarios.RUN_FACTORIES if name not in scenarios.RESTORE_ONLY])
def test_loaded_checkpoint_matches_release(name):
    assert_matches_release(wb.load(DIRECTORY / name, **scenarios.LOAD_ARGUMENTS.get(name, {})), name)


@pytest.mark.parametrize("name", scenarios.RUN_FACTORIES)
def test_restored_checkpoint_matches_release(name):
    run = scenarios.RUN_FACTORIES[name]()
    run.restore(DIRECTORY / name)
    assert_matches_release(run, name)


@pytest.mark.parametrize("name", scenarios.POLICY_FACTORIES)
def test_policy_matches_release(name):
    run = wb.Run(wb.Policy.load(DIRECTORY / f"{name}.policy"), [])
    actual = scenarios.get_outputs(run, scenarios.POLICY_ENVS[name])
    np.testing.assert_allclose(actual, EXPECTED[f"{name}.policy"]["outputs"], rtol=1e-4, atol=1e-5)
