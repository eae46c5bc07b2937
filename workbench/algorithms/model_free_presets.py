"""The presets of the model-free algorithms. `Algorithm` has the order in which the layers apply."""

from workbench.algorithms.pipelines import Preset
from workbench.core.schedules import Linear

_IMAGES = {"capacity": 100_000, "hidden": (), "batch_size": 32, "lr": 5e-4}
_GOALS = {"normalize": True, "gamma": 0.95, "n_envs": 4, "steps_per_collect": 1, "batch_size": 256, "critics": 1}
_PENDULUM = {"hidden": (64, 64), "lr": 3e-3, "gamma": 0.98, "warmup_steps": 400}
_EIGHT_ENVS = {"n_envs": 8, "steps_per_collect": 1, "updates_per_collect": 4}
_MINATAR = _IMAGES | {"n_envs": 16, "steps_per_collect": 1, "batch_size": 64, "warmup_steps": 5000}
_MINATAR |= {"target_every": 100, "epsilon": Linear(1.0, 0.01, 100_000)}
_ATARI = _IMAGES | {"n_envs": 8, "steps_per_collect": 1, "updates_per_collect": 2, "warmup_steps": 10_000}
_ATARI |= {"lr": 1e-4, "target_every": 250, "epsilon": Linear(1.0, 0.01, 100_000)}
_MUJOCO = {"hidden": (256, 256), "batch_size": 256, "lr": Linear(1e-3, 3e-4, 1_000_000), "warmup_steps": 10_000}
_MUJOCO |= {"n_envs": 4, "updates_per_collect": 2}
_FETCH = {"n_step": 3, "warmup_steps": 10_000}
_FETCH_REACH = {"n_step": 1, "warmup_steps": 1000, "updates_per_collect": 2}
_CONTINUOUS: dict[str, Preset] = {
    "image": _IMAGES | {"hidden": (128,)},
    # They update after every env step or so, far too often for whole passes over the demonstrations.
    "demos": {"bc_samples_per_update": 128},
    "clone": {"critic_head_start": 2000},
}

DQN: dict[str, Preset] = {
    "default": {"hidden": (128, 128), "batch_size": 128, "n_step": 3, "steps_per_collect": 4, "target_every": 50},
    "discrete": {"hidden": (64,), "n_step": 1, "target_every": 25, "n_envs": 4, "steps_per_collect": 1},
    "goal": {"gamma": 0.95, "n_step": 1, "target_every": 10, "epsilon": Linear(1.0, 0.2, 5000)},
    "image": _IMAGES | {"epsilon": Linear(1.0, 0.05, 5000)},
    "minatar": _MINATAR,
    "atari": _ATARI,
    "CartPole-v1": {
        "hidden": (64, 64),
        "lr": Linear(4e-3, 3e-4, 30_000),
        "epsilon": Linear(1.0, 0.05, 4000),
        "batch_size": 64,
        "updates_per_collect": 2,
        "n_step": 8,
        "target_every": 40,  # at 10, Q-values diverge once a user asks for n_step=1
        "warmup_steps": 500,
        "normalize": True,
    },
    "Acrobot-v1": _EIGHT_ENVS
    | {"hidden": (128, 128, 128), "lr": Linear(4e-3, 1e-5, 100_000), "gamma": 0.97, "target_every": 100}
    | {"epsilon": Linear(1.0, 0.01, 20_000), "persistence": 5},
    "MountainCar-v0": _EIGHT_ENVS
    | {"updates_per_collect": 2, "lr": Linear(3e-3, 2e-5, 120_000), "n_step": 5, "target_every": 25}
    | {"epsilon": Linear(1.0, 0.03, 40_000), "persistence": 25, "capacity": 50_000, "normalize": True},
    "LunarLander-v3": _EIGHT_ENVS
    | {"hidden": (128, 128, 128), "lr": Linear(2e-3, 2e-5, 100_000), "n_step": 4, "target_every": 100}
    | {"epsilon": Linear(1.0, 0.02, 20_000)},
    "workbench/BitFlip-v0": {
        "hidden": (384,),
        "lr": Linear(2e-3, 5e-4, 400_000),
        "gamma": 0.98,
        "epsilon": 0.3,
        "double": False,
        "target_every": 5,
        "n_envs": 32,
        "steps_per_collect": 1,
        "batch_size": 256,
        "capacity": 10_000,
        "warmup_steps": 2000,
    },
}

SAC: dict[str, Preset] = _CONTINUOUS | {
    "default": {"hidden": (128, 128), "batch_size": 128, "temperature": 0.2, "tau": 0.01},
    "goal": _GOALS | {"hidden": (64, 64), "lr": 3e-3, "tau": 0.05, "temperature": 0.1},
    "Pendulum-v1": _PENDULUM | {"tau": 0.03},
    "mujoco": _MUJOCO,
}

TD3: dict[str, Preset] = _CONTINUOUS | {
    "default": {"hidden": (128, 128), "batch_size": 128, "tau": 0.01},
    "goal": _GOALS
    | {"hidden": (128, 128, 128), "epsilon": 0.3, "action_noise": 0.2, "action_penalty": 0.1, "target_noise": 0.0},
    "Pendulum-v1": _PENDULUM | {"tau": 0.05, "action_noise": 0.2},
    "mujoco": _MUJOCO,
    "fetch": _FETCH,
    "FetchReach-v4": _FETCH_REACH | {"tau": 0.05},
}

PPO: dict[str, Preset] = {
    "default": {"entropy_coef": 0.005},
    # With its usual ten epochs, PPO undoes most of each cloning update.
    "demos": {"epochs": 3, "lr": 3e-3, "center": True},
    "discrete": {"entropy_coef": 0.1, "epochs": 4, "lr": 3e-3, "gae_lambda": 0.8},
    "image": {"epochs": 4, "lr": 5e-4},
    "minatar": {"n_envs": 64, "steps_per_collect": 64, "batch_size": 256, "epochs": 3, "entropy_coef": 0.01},
    "atari": {"n_envs": 16, "hidden": (), "lr": 3e-4, "clip": 0.1, "entropy_coef": 0.01},
    "minigrid": {"n_envs": 16, "epochs": 4, "lr": 1e-3, "gae_lambda": 0.95, "entropy_coef": 0.01},
    "mujoco": {"steps_per_collect": 256, "lr": Linear(1e-3, 1e-5, 1_000_000), "entropy_coef": 0.0, "center": True},
    "LunarLander-v3": {"n_envs": 16, "steps_per_collect": 256, "epochs": 8, "entropy_coef": 0.01}
    | {"lr": Linear(1e-3, 1e-4, 600_000), "gamma": 0.999, "gae_lambda": 0.98},
    "clone": {"lr": 3e-4},
}

PQN: dict[str, Preset] = {
    "default": {"hidden": (128, 128), "n_envs": 32, "steps_per_collect": 32, "batch_size": 64, "epochs": 4}
    | {"lr": 5e-4, "gae_lambda": 0.95, "epsilon": Linear(1.0, 0.05, 50_000)},
    "image": {"hidden": (), "epochs": 2, "gae_lambda": 0.65},
    "minatar": {"n_envs": 128, "batch_size": 128, "lr": Linear(5e-4, 1e-6, 10_000_000)}
    | {"epsilon": Linear(1.0, 0.05, 1_000_000)},
    "atari": {"n_envs": 128, "batch_size": 128, "lr": 2.5e-4, "epsilon": Linear(1.0, 0.001, 1_000_000)},
}

RAINBOW: dict[str, Preset] = {
    "default": {"hidden": (128, 128), "n_step": 3, "steps_per_collect": 4, "target_every": 50}
    | {"prioritized": True, "priority_alpha": 0.5, "epsilon": Linear(1.0, 0.01, 5000)},
    "goal": {"gamma": 0.95, "n_step": 1, "target_every": 10, "epsilon": Linear(1.0, 0.2, 5000)}
    | {"min_value": -20, "max_value": 20},
    "image": _IMAGES | {"min_value": -10, "max_value": 10},
    "minatar": _MINATAR | {"min_value": 0, "max_value": 40},
    "atari": _ATARI,
}

TD7: dict[str, Preset] = _CONTINUOUS | {
    "default": {"hidden": (128, 128), "batch_size": 128, "target_every": 100}
    | {"prioritized": True, "priority_alpha": 0.4, "priority_beta": 0.0},
    "goal": _GOALS | {"epsilon": 0.3, "action_noise": 0.2, "action_penalty": 0.1, "target_noise": 0.0},
    "image": _IMAGES | {"hidden": (128, 128)},
    "mujoco": {"lr": Linear(1e-3, 3e-4, 300_000), "warmup_steps": 10_000, "target_every": 250}
    | {"steps_per_collect": 3, "updates_per_collect": 2, "selection_start": 200_000, "selection_episodes": 5},
    "fetch": _FETCH,
    "FetchReach-v4": _FETCH_REACH,
}
