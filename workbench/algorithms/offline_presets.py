"""The presets of IQL and ReBRAC. `Algorithm` has the order in which the layers apply."""

from workbench.algorithms.pipelines import Preset

_DEFAULT = {"hidden": (128, 128), "normalize": True, "tau": 0.01}
_PENDULUM = {"hidden": (64, 64), "lr": 3e-3, "gamma": 0.98, "tau": 0.05, "batch_size": 128}
_IMAGES = {"hidden": (128,), "batch_size": 32, "lr": 5e-4}

IQL: dict[str, Preset] = {
    "default": _DEFAULT,
    "image": _IMAGES,
    "mujoco": {"inverse_temperature": 1.0, "n_step": 5, "tau": 0.03},
    "CartPole-v1": _PENDULUM,
    "Pendulum-v1": _PENDULUM | {"extrinsic_strength": 0.1},
}

REBRAC: dict[str, Preset] = {"default": _DEFAULT, "image": _IMAGES, "Pendulum-v1": _PENDULUM}
