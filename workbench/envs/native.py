"""The vector envs of ALE and EnvPool, which fix their seeds, reward clipping and episodic life at construction."""

from __future__ import annotations

import sys
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.envs.layers import iterate_wrappers, list_layers, list_members
from workbench.envs.scoring import TASK_CONTINUES, TASK_STEP

_ENVPOOL_RENDER_ATTRIBUTES = ("_render_mode", "_render_env_id", "_render_width", "_render_height", "_render_camera_id")


def _is_instance(env: Any, module: str, class_name: str) -> bool:
    """Check the class of `env.unwrapped` without importing the optional `module`."""
    return isinstance(env.unwrapped, getattr(sys.modules.get(module), class_name, ()))


def is_envpool(env: Any) -> bool:
    return _is_instance(env, "envpool.python.envpool", "EnvPoolMixin")


def is_ale_vector_env(env: Any) -> bool:
    return _is_instance(env, "ale_py.vector_env", "AtariVectorEnv")


def find_envpool_id(pool: Any) -> str:
    """Return the registered id whose defaults best match `pool.config`; a pool stores no id. Aliases lose ties."""
    config, class_name = pool.config, type(pool.spec).__name__
    match_scores = {
        task_id: sum(1 if config[key] == value else -1 for key, value in defaults.items() if key in config)
        for task_id, (_, spec_name, defaults) in sys.modules["envpool.registration"].registry.specs.items()
        if spec_name == class_name
    }
    return max(
        match_scores, key=lambda task_id: (match_scores[task_id], "/" not in task_id, task_id), default=class_name
    )


def rebuild_envpool(env: Any, **changes: Any) -> Any:
    """`env` with a new pool that has these `changes` to its configuration. Wrappers are kept, and changed in place."""
    pool = _create_envpool(env.unwrapped, changes)
    if env is env.unwrapped:
        return pool
    list_layers(env)[-2].env = pool
    return env


def _create_envpool(pool: Any, changes: dict[str, Any]) -> Any:
    if "seed" in changes:  # env i gets `seed + i`, as an int32
        changes = changes | {"seed": changes["seed"] % (2**31 - pool.num_envs), "env_seed": []}
    spec_class = type(pool.spec)
    created = type(pool)(spec_class(spec_class.gen_config(**pool.config | changes)))
    vars(created).update({name: vars(pool)[name] for name in _ENVPOOL_RENDER_ATTRIBUTES if name in vars(pool)})
    return created


def _get_ale_arguments(base: Any) -> dict[str, Any]:
    """Return the constructor arguments that `patches` recorded."""
    if not hasattr(base, "constructor_arguments"):
        raise ValueError(
            "This AtariVectorEnv was made before workbench was imported, so its reward_clipping is unknown and the "
            "game's score cannot be reported. Make it again."
        )
    return base.constructor_arguments


def _ends_at_life_loss(arguments: dict[str, Any]) -> bool:
    return arguments["episodic_life"] or arguments["life_loss_info"]


def _reinitialize_ale(base: Any) -> None:
    """Recreate the emulators without reward clipping, keeping the recorded constructor arguments."""
    arguments = _get_ale_arguments(base)
    type(base).__init__(base, **arguments | {"reward_clipping": False})
    base.constructor_arguments = arguments


def create_replacements(env: Any) -> dict[int, Any]:
    """Return a `deepcopy` memo that maps the id of an uncopyable native env to a new instance."""
    base = env.unwrapped
    if is_envpool(env):
        return {id(base): _create_envpool(base, {})}
    return {id(base): type(base)(**_get_ale_arguments(base))} if is_ale_vector_env(env) else {}


def disable_episodic_life(env: Any) -> Any:
    """`env`, changed for evaluation so that an episode is a whole game."""
    base = env.unwrapped
    if is_envpool(env) and base.config.get("episodic_life"):
        return rebuild_envpool(env, episodic_life=False)
    if is_ale_vector_env(env) and _ends_at_life_loss(arguments := _get_ale_arguments(base)):
        base.constructor_arguments = arguments | {"episodic_life": False, "life_loss_info": False}
        _reinitialize_ale(base)
    for member in list_members(env):
        for layer in iterate_wrappers(member):
            if isinstance(layer, gym.wrappers.AtariPreprocessing):
                layer.terminal_on_life_loss = False
    return env


def set_render_mode(env: Any, mode: str | None) -> None:
    setattr(env.unwrapped, "_render_mode" if is_envpool(env) else "render_mode", mode)


def install_task_reports(env: Any) -> bool:
    """Make an Atari vector env report the game's own rewards and ends in its info. Returns whether `env` is one."""
    base = env.unwrapped
    if not (is_envpool(env) or is_ale_vector_env(env)):
        return False
    config = base.config if is_envpool(env) else vars(base)
    if config["batch_size"] != base.num_envs or config.get("max_num_players", 1) != 1:
        raise ValueError(
            f"Every step must return one row for each env: expected batch_size={base.num_envs} and max_num_players=1, "
            f"got {config['batch_size']} and {config.get('max_num_players', 1)}"
        )
    if is_envpool(env) and "episodic_life" not in config:
        return False
    if "step" not in vars(base):
        base.step = (_EnvPoolAtariStep if is_envpool(env) else _AleStep)(base)
    return True


def _create_reports(reward: np.ndarray, has_ended: np.ndarray) -> np.ndarray:
    """Return the `TASK_STEP` array [n, 3]."""
    return np.column_stack((reward, has_ended, np.full(len(reward), np.nan)))


class _EnvPoolAtariStep:
    def __init__(self, pool: Any) -> None:
        self._step = pool.step

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._step(*args)
        info[TASK_STEP] = _create_reports(info["reward"], info["terminated"])
        info[TASK_CONTINUES] = np.ones(len(reward), bool)  # read only after the loss of a life
        return obs, reward, terminated, truncated, info


class _AleStep:
    """ALE does not report the unclipped reward, so its clipping is turned off and done here."""

    def __init__(self, base: Any) -> None:
        self._step, self._arguments = base.step, _get_ale_arguments(base)
        self._frame_numbers = self._carried_reward = self._is_skipped = np.zeros(base.num_envs, int)
        self._skips_steps = base.autoreset_mode == gym.vector.AutoresetMode.NEXT_STEP
        if self._arguments["reward_clipping"]:
            _reinitialize_ale(base)

    def __call__(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._step(action)
        # With `life_loss_info` the step after a lost life is a real one, but is not stored. Its reward joins the next.
        info[TASK_CONTINUES] = continues = info["episode_frame_number"] > self._frame_numbers
        task_reward = reward + self._carried_reward * continues
        info[TASK_STEP] = _create_reports(task_reward, terminated & (not _ends_at_life_loss(self._arguments)))
        self._carried_reward, self._is_skipped = reward * self._is_skipped, terminated & self._skips_steps
        self._frame_numbers = info["episode_frame_number"].copy()
        if "final_obs" in info:
            info["final_info"] = {TASK_STEP: info[TASK_STEP]}
        return obs, reward.clip(-1, 1) if self._arguments["reward_clipping"] else reward, terminated, truncated, info
