"""How an agent gets its data. A pipeline owns the settings of the loop, and builds the stages."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from workbench.agents import Agent
from workbench.agents.dataset_buffer import add_next_actions, create_dataset_buffer
from workbench.agents.planner import Planner
from workbench.core.checks import Count, Natural, NonNegative, Positive
from workbench.core.schedules import Linear
from workbench.core.spaces import is_goal_space
from workbench.core.tunable import BatchSize, Discount, LinearFraction, TunableFraction
from workbench.demos import Demonstrations
from workbench.envs.games import Game
from workbench.envs.self_play import GameEnv, SelfPlay
from workbench.envs.source import EnvSource, Vectorization
from workbench.imitation.recording import DRIVER_NOTE
from workbench.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from workbench.training.dataset_mixer import DatasetFraction, DatasetMixer
from workbench.training.stages.collector import Collector
from workbench.training.stages.off_policy import HERLearner, OffPolicyLearner, UpdateCount
from workbench.training.stages.offline import DelayedCollector, OfflineLearner
from workbench.training.stages.on_policy import EpochCount, OnPolicyLearner
from workbench.training.stages.planning import Reanalyser, ReanalyseRatio, SequenceLearner

Preset = dict[str, Any]


class PipelineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True)

    seed: Natural = 0
    batch_size: BatchSize = 64
    gamma: Discount = 0.99
    extrinsic_strength: NonNegative = 1.0
    normalize_rewards: bool = False
    eval_every: Count | None = None
    eval_episodes: Count = 10
    eval_stochastic: bool = False
    threads: Count | None = None


class OnlineConfig(PipelineConfig):
    n_envs: Count = 1
    steps_per_collect: Count = 1
    vectorization: Vectorization = "auto"


class OnPolicyConfig(OnlineConfig):
    n_envs: Count = 8
    steps_per_collect: Count = 128
    batch_size: BatchSize = 256
    epochs: EpochCount = 10
    gae_lambda: TunableFraction = 0.95
    time_horizon: Count | None = None
    target_kl: Positive | None = None


class ReplayConfig(OnlineConfig):
    capacity: Count = 1_000_000
    n_step: Count = 1
    warmup_steps: Natural = 1000
    updates_per_collect: UpdateCount = 1
    prioritized: bool = False
    priority_alpha: NonNegative = 0.6
    priority_beta: LinearFraction = Linear(0.4, 1.0, 100_000)


class OffPolicyConfig(ReplayConfig):
    hindsight: Any = False
    dataset_fraction: DatasetFraction = 0.0


class SearchConfig(ReplayConfig):
    reanalyse: ReanalyseRatio = 0.0
    opening_moves: Natural = 0


class OfflineConfig(PipelineConfig):
    batch_size: BatchSize = 256
    n_step: Count = 1
    offline_steps: Natural | None = None
    capacity: Count = 1_000_000
    dataset_fraction: DatasetFraction = 0.5


@dataclass(frozen=True)
class Pipeline:
    """One run's loop. `settings` has the fields of `config_class`, and the agent's."""

    config_class: ClassVar[type[PipelineConfig]] = PipelineConfig
    presets: ClassVar[dict[str, Preset]] = {}
    """For an algorithm that has none of its own."""
    needs_env: ClassVar[bool] = True

    settings: Any
    source: Any
    """An `EnvSource`, or None if there is no env."""
    dataset: Demonstrations | None
    buffer_seed: int
    env_seed: int

    @classmethod
    def create_game_source(cls, game: Game) -> EnvSource:
        return EnvSource(partial(GameEnv, game))

    @classmethod
    def adapt_to_env_count(cls, defaults: Preset, env_count: int) -> Preset:
        """`defaults` for another `n_envs`, with about the same rollout size and updates for each env step."""
        values = {name: field.default for name, field in cls.config_class.model_fields.items()} | defaults
        rollout_size = values["n_envs"] * values["steps_per_collect"]
        steps = max(1, round(rollout_size / env_count))
        adapted = defaults | {"n_envs": env_count, "steps_per_collect": steps}
        if "updates_per_collect" in values:
            update_count = values["updates_per_collect"] * steps * env_count / rollout_size
            adapted["updates_per_collect"] = max(1, round(update_count))
        return adapted

    def create_agent(self, agent_class: type[Agent], options: dict[str, Any]) -> Agent:
        return agent_class(*self.source.spaces, **options)

    def build_stages(self, agent: Any) -> list[Any]:
        raise NotImplementedError

    def create_collector(self, agent: Any, buffer: ReplayBuffer) -> Collector:
        settings = self.settings
        options: dict[str, Any] = self.get_settings("steps_per_collect", "n_envs", "vectorization") | {
            "seed": self.env_seed
        }
        return Collector(self.source, agent, buffer, warmup_steps=getattr(settings, "warmup_steps", 0), **options)

    def get_settings(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in names}


class OnPolicyPipeline(Pipeline):
    """Collects a rollout, and trains on it for `epochs` passes."""

    config_class = OnPolicyConfig

    def build_stages(self, agent: Any) -> list[Any]:
        if self.dataset is not None:
            raise ValueError("An on-policy algorithm learns only from its own steps, so it takes no dataset=")
        env_count = self.settings.n_envs
        capacity = env_count * (self.settings.steps_per_collect + 2 * (agent.stack - 1))
        buffer = ReplayBuffer(capacity, agent.stack, env_count, self.buffer_seed)
        options = self.get_settings("batch_size", "epochs", "gamma", "gae_lambda", "target_kl", "time_horizon")
        learner = OnPolicyLearner(agent, buffer, **options)
        return [self.create_collector(agent, buffer), learner]


class _ReplayPipeline(Pipeline):
    presets: ClassVar[dict[str, Preset]] = {"image": {"capacity": 100_000, "batch_size": 32}}

    def create_buffer(self, agent: Any) -> ReplayBuffer:
        settings = self.settings
        layout = {"stack": agent.stack, "n_envs": settings.n_envs, "seed": self.buffer_seed}
        if settings.prioritized:
            return PrioritizedReplayBuffer(settings.capacity, settings.priority_alpha, settings.priority_beta, **layout)
        return ReplayBuffer(settings.capacity, **layout)


class OffPolicyPipeline(_ReplayPipeline):
    """Collects into a replay buffer, and trains on samples of it.

    `dataset` is the buffer's first content or, with a `dataset_fraction`, that fraction of every batch.
    """

    config_class = OffPolicyConfig

    def build_stages(self, agent: Any) -> list[Any]:
        buffer = self.create_buffer(agent)
        options = self.get_settings("batch_size", "updates_per_collect", "gamma", "n_step", "warmup_steps")
        if (hindsight := self._create_hindsight()) is None:
            learner = OffPolicyLearner(agent, buffer, **options)
        else:
            learner = HERLearner(agent, buffer, hindsight, **options)
        collector = self.create_collector(agent, buffer)
        if fraction := self.settings.dataset_fraction:
            if self.dataset is None:
                raise ValueError(f"dataset_fraction={fraction} has no effect without dataset=")
            dataset_buffer = create_dataset_buffer(self.dataset, agent, self.buffer_seed + 1)
            learner.dataset_mixer = DatasetMixer(dataset_buffer, fraction)
        elif self.dataset is not None:
            self.dataset.add_to(buffer)
        return [collector, learner]

    def _create_hindsight(self) -> Any:
        setting, source = self.settings.hindsight, self.source
        if setting is False or setting is None:
            return None
        if not is_goal_space(source.spaces[0]):
            raise ValueError(
                f"hindsight needs Dict observations with 'achieved_goal' and 'desired_goal', but {source.name} has "
                f"{source.spaces[0]}"
            )
        if setting is True or isinstance(setting, str):
            compute_reward, compute_terminated = source.get_goal_callbacks()
            strategy: Any = "future" if setting is True else setting
            return Hindsight(compute_reward, compute_terminated, strategy=strategy)
        return setting


class SearchPipeline(_ReplayPipeline):
    """For a subclass of AlphaZero or MuZero: collects with a search, trains on sequences, and reanalyses them."""

    config_class = SearchConfig

    @classmethod
    def create_game_source(cls, game: Game) -> EnvSource:
        return SelfPlay(game)

    def create_agent(self, agent_class: type[Agent], options: dict[str, Any]) -> Agent:
        if not issubclass(agent_class, Planner):
            raise TypeError(f"SearchPipeline needs a subclass of wb.AlphaZero or wb.MuZero, not {agent_class.__name__}")
        rules = self.source.rules if isinstance(self.source, SelfPlay) else None
        return agent_class.from_spaces(*self.source.spaces, game=rules, **options)

    def build_stages(self, agent: Any) -> list[Any]:
        if self.dataset is not None:
            raise ValueError("An algorithm that searches needs its own search targets, so it takes no dataset=")
        if isinstance(self.source, SelfPlay):
            self.source.opening_moves = self.settings.opening_moves
        buffer = self.create_buffer(agent)
        options = self.get_settings("batch_size", "updates_per_collect", "n_step", "warmup_steps")
        learner = SequenceLearner(agent, buffer, **options)
        return [self.create_collector(agent, buffer), learner, Reanalyser(agent, buffer, self.settings.reanalyse)]


class OfflinePipeline(Pipeline):
    """Trains on `dataset`. Steps are updates, and the env, if there is one, is only evaluated on.

    After `offline_steps`, each step is one env step and one update, `dataset_fraction` of whose batch is `dataset`'s.
    """

    config_class = OfflineConfig
    needs_env = False

    @classmethod
    def adapt_to_env_count(cls, defaults: Preset, env_count: int) -> Preset:
        return defaults

    def create_agent(self, agent_class: type[Agent], options: dict[str, Any]) -> Agent:
        if self.dataset is None:
            raise ValueError("An offline algorithm needs dataset=: demonstrations, or their path")
        if self.source is None:
            return agent_class(self.dataset.observation_space, self.dataset.action_space, **options)
        return super().create_agent(agent_class, options)

    def build_stages(self, agent: Any) -> list[Any]:
        settings, options = self.settings, self.get_settings("batch_size", "gamma", "n_step")
        dataset_buffer = create_dataset_buffer(self._get_checked_dataset(), agent, self.buffer_seed)
        add_next_actions(dataset_buffer, agent)
        offline = OfflineLearner(agent, dataset_buffer, env=self.source, end_step=settings.offline_steps, **options)
        if settings.offline_steps is None:
            return [offline]
        if self.source is None:
            raise ValueError(f"offline_steps={settings.offline_steps} needs an env to continue on")
        buffer = ReplayBuffer(settings.capacity, agent.stack, self.source.fixed_count or 1, self.buffer_seed + 1)
        collector = DelayedCollector(self.source, agent, buffer, seed=self.env_seed, start_step=settings.offline_steps)
        online = OffPolicyLearner(agent, buffer, updates_per_collect=buffer.n_envs, **options)
        online.dataset_mixer = DatasetMixer(dataset_buffer, settings.dataset_fraction)
        return [collector, online, offline]

    def _get_checked_dataset(self) -> Demonstrations:
        dataset = self.dataset
        assert dataset is not None
        if DRIVER_NOTE in dataset.notes:
            raise ValueError(f"{dataset.name} cannot be a dataset for offline RL. {DRIVER_NOTE} Use wb.clone.")
        if dataset.steps and self.settings.extrinsic_strength and not dataset.rewards.any():
            raise ValueError(
                f"{dataset.name} has no rewards: all {dataset.steps:,} are 0 or missing. Offline RL needs them; "
                "wb.clone does not, and neither do reward_signals with extrinsic_strength=0."
            )
        return dataset
