import copy
import pickle

import numpy as np
import pytest
import torch

import workbench as wb
from tests.demos.files import SPACES, random_demos


@pytest.fixture
def buffer():
    buffer = wb.ReplayBuffer(8, seed=0)
    for step in range(4):
        obs, next_obs = ({"position": np.float32([value]), "pair": (value, 0)} for value in (step, step + 1))
        buffer.add(obs, 0, 1.0, next_obs, False, info={"lives": np.array([3])})
    return buffer


@pytest.mark.parametrize(
    "statement",
    [
        "buffer[:].reward[0] = 5",
        "buffer[:].reward *= 5",
        "buffer[:].reward = np.zeros(4)",
        "buffer[:]['reward'] = np.zeros(4)",
        "buffer[1].reward = 5",
        "buffer[1].obs.position[0] = 5",
        "buffer[1].info.lives[0] = 5",
        "buffer[1].info.lives = 5",
        "buffer[[0, 2]].next_obs.pair[0][:] = 5",
        "buffer[:][:2].reward[0] = 5",
        "buffer[:][0] = buffer[:][1]",
        "demos.returns[0] = 5",
        "demos.episodes[0].terminated[-1] = False",
        "demos.episodes[0].reward = np.zeros(3)",
        "demos.episodes[0].obs.a.bits[:] = 0",
        "del demos.episodes[0]",
        "demos.episodes.reverse()",
    ],
)
def test_writes_to_copies_raise(buffer, statement):
    with pytest.raises(ValueError, match="read-only"):
        exec(statement, {"buffer": buffer, "demos": random_demos(*SPACES[3]), "np": np})
    assert buffer[:].reward.tolist() == [1] * 4


@pytest.mark.filterwarnings("error")
def test_samples_and_deep_copies_are_writable(buffer):
    for batch in (buffer.sample(4), buffer.read(buffer.ids), copy.deepcopy(buffer[:])):
        torch.from_numpy(batch.reward).mul_(2)
        batch.reward = batch.reward + 1
        assert batch.reward.tolist() == [3] * 4
    assert buffer[:].to("cpu").reward.tolist() == [1] * 4


def test_episodes_follow_changes_to_the_demonstrations():
    original = random_demos(*SPACES[0])
    assert len(original.episodes) == 4
    for demos in (pickle.loads(pickle.dumps(original)), original):
        demos.rewards[:] = 2
        assert demos.episodes[0].reward.tolist() == [2] * 3
        demos.rewards = demos.rewards * 2
        assert demos.episodes[0].reward.tolist() == [4] * 3


@pytest.mark.filterwarnings("error")
def test_checkpoint_restores_a_stage_that_holds_read_only_results(tmp_path):
    def create_run():
        demos = random_demos(*SPACES[0])
        episodes, returns = demos.episodes, demos.returns
        run = wb.experiment("dqn", "CartPole-v1")
        run.stages.append(lambda ctx: (episodes, returns))
        return run

    original, restored = create_run(), create_run()
    original.save(tmp_path)
    restored.restore(tmp_path)
    assert restored.stages[-1](None)[0] == original.stages[-1](None)[0]
