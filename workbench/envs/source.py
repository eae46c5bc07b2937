"""Creates envs from an id, a factory function, an env or a vector env."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, cast

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from workbench.core.extras import EXTRAS, require_extra
from workbench.envs import families, native
from workbench.envs.copying import copy_env, copy_normalization_statistics
from workbench.envs.layers import get_member_factories, iterate_layers, iterate_wrappers, list_members, map_members
from workbench.envs.ownership import ResetWatcher
from workbench.envs.scoring import REWARD_WRAPPERS
from workbench.envs.stepping import EnvList, Envs, Vectorised
from workbench.envs.threads import ThreadedStepper

AnyEnv = gym.Env[Any, Any] | VectorEnv
EnvLike = str | AnyEnv | Callable[[], AnyEnv]
Vectorization = Literal["auto", "sync", "threads", "async"]
_MAX_EVALUATION_ENVS = 10
_THREAD_SAFE_MODULES = ("gymnasium.envs.mujoco.", "gymnasium_robotics.")
"""Their envs share no state, and release the GIL while MuJoCo steps."""
_MIN_GYMNASIUM_VECTOR_COUNT = 32
"""Gymnasium's NumPy vector envs have a fixed cost for each step, so they gain little with fewer envs."""


class EnvSource:
    """An env specification, from which separate training and evaluation instances are created.

    Args:
        trained: the source that the agent was trained on. Envs made by an id or a function get its statistics.
    """

    def __init__(self, env: EnvLike, trained: EnvSource | None = None) -> None:
        self._given, self._trained = env, trained
        self._first: AnyEnv | None = None
        self._spares_keep_state = False

    @staticmethod
    def of(env: EnvLike | EnvSource) -> EnvSource:
        return env if isinstance(env, EnvSource) else EnvSource(env)

    @property
    def first(self) -> AnyEnv:
        """The env that spaces and callbacks are read from. Training uses it, unless `uses_vector_entry_point`."""
        if self._first is None:
            self._first = _create_env(self._given)
        return self._first

    @property
    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """One env's observation and action spaces."""
        env = self.first
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space

    @cached_property
    def name(self) -> str:
        """The env's id, which selects presets, or its class name."""
        env: Any = self.first.unwrapped
        if native.is_envpool(env):
            return native.find_envpool_id(env)
        spec = env.get_attr("spec")[0] if hasattr(env, "env_fns") else env.spec
        return spec.id if spec is not None else type(env).__name__

    @property
    def fixed_count(self) -> int | None:
        """The number of envs if an instance was passed, or else None."""
        if isinstance(self.first, VectorEnv):
            return None if isinstance(self._given, str) else self.first.num_envs
        return 1 if self.first is self._given else None

    def create_training_envs(self, count: int | None) -> Envs:
        fixed = self.fixed_count
        if fixed is not None and count not in (None, fixed):
            raise ValueError(f"n_envs is {count}, but the env instance has {fixed}. Pass an id or a function instead.")
        count = fixed or count or 1
        if isinstance(self.first, VectorEnv) and fixed is None:
            return Vectorised(cast(VectorEnv, _create_env(self._given, count)))
        if self.uses_vector_entry_point(count) and (env := self._create_vector_env(count)) is not None:
            return Vectorised(env)
        if isinstance(self.first, VectorEnv):
            _require_distinct_envs(list_members(self.first))
        training_envs = Vectorised(self.first) if isinstance(self.first, VectorEnv) else self.create_env_list(count)
        if self.first is self._given:
            ResetWatcher.install(self.first.unwrapped)
        return training_envs

    def create_vectorized_envs(self, count: int, vectorization: Vectorization) -> Envs:
        """`create_training_envs` with single envs that step as `vectorization` says. All kinds give the same steps."""
        if vectorization == "auto":
            return self.create_training_envs(count)
        if isinstance(self.first, VectorEnv) or self.first is self._given:
            raise ValueError(
                f"vectorization={vectorization!r} needs an id or a function that makes a single env, but got "
                f"{'a vector env' if isinstance(self.first, VectorEnv) else 'an env instance'}"
            )
        if vectorization != "async":
            return self.create_env_list(count, vectorization)
        factory = partial(_create_worker_env, self._given, gym.registry.get(self.name))
        self.first.close()
        self._first = AsyncVectorEnv([factory] * count, autoreset_mode=AutoresetMode.SAME_STEP)
        return Vectorised(self._first)

    def create_env_list(self, count: int, vectorization: Vectorization = "auto") -> EnvList:
        envs: list[Any] = [self.first, *(_create_env(self._given) for _ in range(count - 1))]
        _require_distinct_envs(envs)
        if vectorization == "threads":
            return EnvList(envs, step_envs=ThreadedStepper(count))
        thread_count, env = min(count, os.cpu_count() or 1), self.first.unwrapped
        is_thread_safe = isinstance(self._given, str) and type(env).__module__.startswith(_THREAD_SAFE_MODULES)
        if vectorization == "auto" and thread_count > 1 and is_thread_safe and env.render_mode is None:
            return EnvList(envs, step_envs=ThreadedStepper(thread_count, is_adaptive=True))
        return EnvList(envs)

    def uses_vector_entry_point(self, count: int) -> bool:
        """Whether the env is an id with its own vector implementation, which is preferable to `count` single envs."""
        spec = self.first.spec if isinstance(self._given, str) and isinstance(self.first, gym.Env) else None
        if spec is None or spec.vector_entry_point is None or spec.additional_wrappers:
            return False
        package = str(spec.vector_entry_point).partition(".")[0]
        # ALE's is another task: it preprocesses frames and clips rewards.
        return package != "ale_py" and count >= (_MIN_GYMNASIUM_VECTOR_COUNT if package == "gymnasium" else 2)

    def _create_vector_env(self, count: int) -> VectorEnv | None:
        """None, with a warning, if the id's vector implementation cannot replace its single env."""
        try:
            env = gym.make_vec(self.name, count, "vector_entry_point")
        except TypeError as error:  # such as a constructor without `max_episode_steps`
            problem = str(error)
        else:
            if (env.single_observation_space, env.single_action_space) == self.spaces:
                return env
            problem = "its spaces differ from the single env's"
            env.close()
        warnings.warn(f"The vector_entry_point of {self.name} is not used: {problem}", stacklevel=2)
        return None

    def create_spare(self, index: int = 0, render: bool = False) -> AnyEnv:
        """Create an env that shares no state with training. For an unwrapped vector env, it matches member `index`."""
        env, first = self._given, self.first
        if isinstance(env, str):
            self._spares_keep_state = native.is_ale_vector_env(first)
            can_render = "rgb_array" in first.metadata.get("render_modes", ())
            return families.create_env_from_id(env, render_mode="rgb_array" if render and can_render else None)
        if factories := get_member_factories(first):
            spare = factories[index % len(factories)]()
            if any(spare.unwrapped is used.unwrapped for used in getattr(first, "envs", ())):
                spare = copy_env(spare)
        elif (spare := _create_env(self._given)).unwrapped is first.unwrapped:
            spare = copy_env(first)
        spare = native.disable_episodic_life(spare)
        for member in list_members(spare):
            # An env that already renders to arrays may use them as observations.
            if "rgb_array" in member.metadata.get("render_modes", ()) and member.unwrapped.render_mode != "rgb_array":
                native.set_render_mode(member, "rgb_array" if render else None)
        statistics_source = first if self._trained is None or first is env else self._trained.first
        self._spares_keep_state |= copy_normalization_statistics(
            statistics_source, spare, index
        ) or native.is_ale_vector_env(spare)
        self._spares_keep_state |= _has_custom_wrapper(spare) or any(map_members(spare, _has_custom_wrapper))
        return spare

    def create_twin(self) -> AnyEnv:
        """Create an env configured exactly like the training env, for verification."""
        env = _create_env(self._given)
        return copy_env(env) if env.unwrapped is self.first.unwrapped else env

    def create_evaluation_envs(self, episodes: int) -> Envs:
        """Create envs to run `episodes` episodes in parallel, limited to about `_MAX_EVALUATION_ENVS`."""
        spare = self.create_spare()
        if isinstance(spare, VectorEnv) and self.fixed_count is None:
            spare = _create_env(self._given, min(episodes, _MAX_EVALUATION_ENVS))
        if isinstance(spare, VectorEnv):
            return Vectorised(spare)
        members = self.fixed_count or 1
        count = min(episodes, -(-_MAX_EVALUATION_ENVS // members) * members)
        envs: list[Any] = [spare, *(self.create_spare(index) for index in range(1, count))]
        return EnvList(envs)

    @property
    def has_stale_evaluation_envs(self) -> bool:
        """Whether evaluation envs keep state across `reset`, or are copies of an instance that the user may modify."""
        if self._spares_keep_state:
            return True
        return self.first is self._given and not get_member_factories(self.first)

    def get_goal_callbacks(self) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
        """The outermost `compute_reward` and, if there is one, `compute_terminated`."""
        layers = list(iterate_layers(self.first))
        owners = [layer for layer in layers if hasattr(layer, "compute_reward")]
        hint = "Pass hindsight=wb.Hindsight(compute_reward, compute_terminated) instead."
        if not owners:
            raise ValueError(f"hindsight needs the env's compute_reward, and {self.name} has none. {hint}")
        for layer in layers[: layers.index(owners[0])]:
            if isinstance(layer, REWARD_WRAPPERS):
                raise ValueError(f"{type(layer).__name__} changes the rewards, but not compute_reward. {hint}")
        terminators = (layer.compute_terminated for layer in layers if hasattr(layer, "compute_terminated"))
        return owners[0].compute_reward, next(terminators, None)


def _require_distinct_envs(envs: list[Any]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ValueError("The env function returned the same env twice; it must make a new one each time")


def _has_custom_wrapper(env: Any) -> bool:
    """A wrapper from outside Gymnasium may keep state between episodes, such as a count of lives."""
    return any(not type(layer).__module__.startswith("gymnasium.") for layer in iterate_wrappers(env))


def _create_worker_env(env: Any, spec: Any) -> Any:
    """A worker that is not forked lacks the ids that a notebook has registered."""
    if spec is not None:
        gym.registry.setdefault(spec.id, spec)
    return _create_env(env)


def _create_env(env: Any, count: int = 1) -> AnyEnv:
    try:
        if isinstance(env, str):
            env = families.create_env_from_id(env, count)
        elif callable(env) and not isinstance(env, gym.Env | VectorEnv):
            env = env()
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        # Gymnasium's own advice would compile Box2D, or install a second pygame.
        missing = getattr(error.__cause__ or error, "name", None)
        for name, extra in EXTRAS.items():
            if missing in extra.modules:
                require_extra(name)
        raise
    if not isinstance(env, gym.Env | VectorEnv):
        raise TypeError(f"Expected a Gymnasium id, env or function that makes one, but got {type(env).__name__}")
    return env
