"""Whole training loops on a CUDA GPU beside Stable-Baselines3 and SBX, on equal work.

The image cases use the network of Mnih et al. 2015 on 4x84x84 bytes, and envs that take negligible time.
SBX needs JAX's CUDA build in its environment, and has no image PPO.
"""

import os
from functools import partial

import race
import training
import wide

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the libraries share the GPU
IMAGE_ENV = partial(wide.RandomObservationEnv, wide.create_image_space(84))
ENV_COUNT, ROLLOUT_LENGTH, EPOCH_COUNT, BATCH_SIZE = 8, 128, 4, 256


def prepare_workbench_ppo():
    import workbench as wb

    options = {"n_envs": ENV_COUNT, "steps_per_collect": ROLLOUT_LENGTH, "epochs": EPOCH_COUNT}
    run = wb.experiment("ppo", IMAGE_ENV, hidden=(), batch_size=BATCH_SIZE, device="cuda", **options)
    return partial(run.train, ENV_COUNT * ROLLOUT_LENGTH, progress=False), ENV_COUNT * ROLLOUT_LENGTH


def prepare_sb3_ppo():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    options = {"n_steps": ROLLOUT_LENGTH, "n_epochs": EPOCH_COUNT, "batch_size": BATCH_SIZE}
    model = PPO("CnnPolicy", make_vec_env(IMAGE_ENV, ENV_COUNT), device="cuda", **options)
    return partial(model.learn, ENV_COUNT * ROLLOUT_LENGTH, reset_num_timesteps=False), ENV_COUNT * ROLLOUT_LENGTH


def create_case(prepare_workbench, prepare_peer, *work):
    return {
        "workbench": partial(prepare_workbench, *work, device="cuda"),
        "sb3": partial(prepare_peer, "stable_baselines3", 1, *work, device="cuda"),
        "sbx": partial(prepare_peer, "sbx", 1, *work, device="cuda"),
    }


CASES = {
    "SAC 256x256": create_case(training.workbench, training.peer, *training.SETTINGS["SAC 256x256"]),
    **{
        f"image DQN, batch {batch_size}": create_case(
            wide.prepare_workbench_dqn, wide.prepare_peer_dqn, wide.create_image_space(84), (), batch_size, 100
        )
        for batch_size in (32, 256)
    },
    "image PPO": {"workbench": prepare_workbench_ppo, "sb3": prepare_sb3_ppo},
}

if __name__ == "__main__":
    targets = dict.fromkeys(CASES, "5x sb3, 2x sbx")
    race.main(__file__, CASES, targets, "Microseconds an env step", rounds=3, seconds=0.5)
