"""`experiment`: assembles a run from its presets and settings. `load`: the same from a checkpoint."""

import copy
import os
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.agents import Policy
from workbench.agents.config import Code
from workbench.agents.policy import check_network_size
from workbench.agents.rewards import GAIL
from workbench.agents.training_state import get_settings
from workbench.algorithms.algorithm import Algorithm, CloningSettings
from workbench.algorithms.pipelines import OfflinePipeline, SearchPipeline
from workbench.algorithms.registry import get_algorithm
from workbench.algorithms.resolution import resolve
from workbench.algorithms.spec import ExperimentSpec, decode_env
from workbench.checkpoint.file import Checkpoint, get_package_versions
from workbench.core.tunable import Tunable, get_marked_fields
from workbench.demos import Demonstrations
from workbench.envs.games import Game
from workbench.envs.self_play import resolve_game
from workbench.envs.source import EnvLike
from workbench.imitation import BCModule
from workbench.imitation.cloning import as_demonstrations
from workbench.nets.optimizers import AdamConfig
from workbench.nets.seeding import seed_torch
from workbench.training.history.history import History
from workbench.training.reward_mixer import RewardMixer
from workbench.training.run import Run
from workbench.training.stages.checkpointer import Checkpointer
from workbench.training.stages.evaluator import Evaluator
from workbench.training.stages.learners import Learner


def experiment(
    algorithm: str | Algorithm, env: EnvLike | Game | type[Game] | None = None, *, demos: Any = None, **settings: Any
) -> Run:
    """A run that is ready to train.

    Args:
        algorithm: an `Algorithm`, or the name of a registered one, such as "dqn", "sac", "ppo" or "muzero".
        env: a Gymnasium id, a function that makes an env, an env, a vector env, a `Game` or a game's name. An
            offline algorithm needs one only for evaluation.
        demos: demonstrations, or their path, for a `BCModule` to clone after each RL update.
        settings: those in docs/training.md. A network's class, or a function without arguments, makes one whose
            weights come from `seed`. `policy` and `dataset` may be paths. `stages` is a list of functions from the
            `Run` to a stage.
    """
    algorithm, source, config, parts = resolve(algorithm, env, demos is not None, settings)
    demos = None if demos is None else as_demonstrations(demos)
    agent_seed, buffer_seed, env_seed, run_seed = np.random.SeedSequence(config.seed).generate_state(4).tolist()
    pipeline = algorithm.pipeline(config, source, parts.get("dataset"), buffer_seed, env_seed)
    options = dict(config) | _instantiate_modules(parts, algorithm.code_settings, config.seed) | {"seed": agent_seed}
    options = {
        name: value for name, value in options.items() if name in algorithm.agent_class.config_class.model_fields
    }
    if has_own_rate := not isinstance(config.optimizer, AdamConfig) and "lr" not in settings:
        del options["lr"]  # a preset's rate must not override the one that the user's optimiser has
    agent = pipeline.create_agent(algorithm.agent_class, options)
    stages = pipeline.build_stages(agent)
    if parts.get("reward_signals") or config.extrinsic_strength != 1 or config.normalize_rewards:
        signals = parts.get("reward_signals") or ()
        mixer = RewardMixer(agent, signals, config.extrinsic_strength, config.normalize_rewards)
        _attach_reward_mixer(algorithm, stages, mixer)
    if demos is not None:
        cloning = {name.removeprefix("bc_"): value for name, value in config if name in CloningSettings.model_fields}
        stages.append(BCModule(agent, demos, **cloning))
    if config.eval_every:
        if source is None:
            raise ValueError(f"eval_every={config.eval_every} needs an env to evaluate on")
        stages.append(
            Evaluator(source, agent, config.eval_every, config.eval_episodes, stochastic=config.eval_stochastic)
        )
    config = config.model_copy(update={"lr": agent.lr}) if has_own_rate else config
    run = Run(agent, stages, seed=run_seed, threads=config.threads, settings=config)
    run.recipe = ExperimentSpec(algorithm, resolve_game(env) or env, parts, demos, get_package_versions()["workbench"])
    _append_stages(run, parts.get("stages") or ())
    return run


def load(folder: str | os.PathLike[str], env: Any = None, *, replay: bool = True, **overrides: Any) -> Run:
    """The run that `experiment` made and `run.save` or a `Checkpointer` saved, ready to resume exactly.

    Code is never saved, so it has to be given again. A run that lacks only stages, schedules or an optimiser can
    still be evaluated.

    Args:
        env: needed if it was a function, an instance, your own `Game` or an id like `module:Name`.
        replay: with False, the envs are not replayed to their saved state, and the open episodes are truncated. Losses
            and a `Hindsight` are then needed only to train.
        overrides: the `algorithm`, unless it is registered; the networks, losses, schedules, `optimizer`, `stages` and
            `Hindsight` that the run had, as new objects; and `device`, to move it.
    """
    saved = Checkpoint(folder)
    restore_advice = f"build it as before and call run.restore({str(folder)!r})."
    if (spec := saved.recipe) is None:
        raise ValueError(f"The run in {folder} was assembled manually: {restore_advice}")
    with saved.wrap_format_errors():
        algorithm_name = str(spec["algorithm"])
    algorithm = get_algorithm(overrides.pop("algorithm", algorithm_name))
    if algorithm.name != algorithm_name:
        raise ValueError(f"The run in {folder} has algorithm={algorithm_name!r}, not {algorithm.name!r}")
    optional = _list_training_code(algorithm, with_losses=not replay)
    with saved.wrap_format_errors():
        _check_declared_sizes(spec, algorithm, saved.size)
        needs_env = env is None and spec.get("has_env", True)
        env = decode_env(spec["env"]) if needs_env else env
        missing = ["env"] * (needs_env and env is None)
        missing += [name for name in spec["needs"] if name not in (*overrides, *optional)]
        unknown = overrides.keys() - {*algorithm.code_settings, "hindsight", "demos", "device", *spec["needs"]}
        fields = algorithm.settings_class.model_fields
        # A setting that is newer than the checkpoint has its default, regardless of current presets.
        newer_names = fields.keys() - {*spec["settings"], *spec["needs"], *CloningSettings.model_fields}
        arguments = {name: fields[name].get_default(call_default_factory=True) for name in newer_names}
        arguments |= spec["settings"] | {"demos": spec["demos"], "dataset": spec.get("dataset")}
        arguments["reward_signals"] = spec.get("reward_signals")
        if spec["policy"] is not None:
            arguments["policy"] = Policy.from_description(spec["policy"], saved.size)
    if unknown:
        raise TypeError(f"load takes no {min(unknown)}=, since settings come from the checkpoint. Use run.set after.")
    if missing:
        expected = ", ".join(f"{name}=..." for name in missing)
        raise ValueError(
            f"The run has custom code, which a checkpoint cannot hold: wb.load({str(folder)!r}, {expected})"
        )
    run = experiment(algorithm, env, **arguments | overrides)
    if saved.every is not None:
        run.stages.append(Checkpointer(saved.path.parent, saved.every))
    code_arguments = ", ".join(f"{name}=..." for name in spec["needs"])
    advice = f"Give load the run's own {code_arguments}, or " * bool(code_arguments) + restore_advice
    run.restore_checkpoint(saved, replay, advice[0].upper() + advice[1:], optional)
    return run


def continue_online(run: Run, env: EnvLike | None = None, **settings: Any) -> Run:
    """A new run that takes env steps, with a copy of the agent, optimisers and history of the offline `run`.

    Args:
        env: by default that of `run`.
        settings: those to change, such as `dataset_fraction`.
    """
    spec = run.recipe
    if spec is None or not issubclass(spec.algorithm.pipeline, OfflinePipeline):
        raise ValueError(f"continue_online takes an offline run from wb.experiment, not {run!r}")
    if run.settings.offline_steps is not None and run.steps > run.settings.offline_steps:
        raise ValueError(f"{run!r} has been online since offline_steps={run.settings.offline_steps}; call train")
    arguments = {name: value for name, value in run.settings if spec.demos or name not in CloningSettings.model_fields}
    for name, part in spec.parts.items():
        arguments[name] = copy.deepcopy(part) if isinstance(part, torch.nn.Module) else part
    arguments |= {"demos": spec.demos} | settings | {"offline_steps": run.steps}
    online = experiment(spec.algorithm, spec.env if env is None else env, **arguments)
    state = run.agent.training_state_dict() | {"settings": get_settings(online.agent)}
    online.agent.load_training_state_dict(state)
    online.ctx.env_step, online.ctx.train_iter = run.steps, run.ctx.train_iter
    online.ctx.history = History.from_data(copy.deepcopy(run.history.data()))
    for stage in online.stages:
        if isinstance(stage, Evaluator):  # the history already has this step's evaluation
            stage.load_state_dict(stage.state_dict() | {"last_step": run.steps})
    return online


def _list_training_code(algorithm: Algorithm, with_losses: bool) -> list[str]:
    """The settings that may be code and that evaluation does not need."""
    names = [*get_marked_fields(algorithm.settings_class, Tunable), "priority_beta", "beta", "stages", "optimizer"]
    return [*names, *algorithm.agent_class.loss_names, "hindsight"] if with_losses else names


def _check_declared_sizes(spec: dict[str, Any], algorithm: Algorithm, file_size: int) -> None:
    """A small file must not make us build something huge, or read other files."""
    settings, env = spec["settings"], spec["env"]
    check_network_size(settings, file_size)
    sizes = {name: settings.get(name, 0) for name in ("n_envs", "bins", "stack")}
    sizes["cells"] = env["rows"] * env["columns"] if isinstance(env, dict) else 0
    for name, size in sizes.items():
        if size > file_size:
            raise ValueError(f"it declares a larger run than it holds: {name}={size} in a file of {file_size} bytes")
    if settings.keys() & algorithm.code_settings.keys() or str in (type(spec["demos"]), type(spec.get("dataset"))):
        raise ValueError("its settings name other files")
    for signal in spec.get("reward_signals") or ():
        check_network_size({"hidden": signal.hidden}, file_size)
        if isinstance(signal, GAIL) and not isinstance(signal.demos, Demonstrations):
            raise ValueError("its reward_signals name other files")


def _instantiate_modules(parts: dict[str, Any], kinds: dict[str, Code], seed: int) -> dict[str, Any]:
    """`parts`, with each network's factory and each loss module's class called under `seed`."""

    def is_factory(name: str, part: Any) -> bool:
        target = part.func if isinstance(part, partial) else part
        if kinds[name] is Code.NETWORK:
            return callable(part) and not isinstance(part, torch.nn.Module)
        return isinstance(target, type) and issubclass(target, torch.nn.Module)

    with seed_torch(seed):
        return {name: part() if is_factory(name, part) else part for name, part in parts.items()}


def _attach_reward_mixer(algorithm: Algorithm, stages: list[Any], mixer: RewardMixer) -> None:
    learners = [stage for stage in stages if isinstance(stage, Learner)]
    if not learners or issubclass(algorithm.pipeline, SearchPipeline):
        raise ValueError(f"reward_signals and extrinsic_strength need a model-free learner, which {algorithm} lacks")
    for learner in learners:
        learner.reward_mixer = mixer


def _append_stages(run: Run, factories: Any) -> None:
    if not isinstance(factories, list | tuple) or not all(map(callable, factories)):
        raise TypeError(f"stages={factories!r:.80}: expected a list of functions from the Run to a stage")
    with seed_torch(run.settings.seed + 1):
        for factory in factories:
            if not callable(stage := factory(run)):
                raise TypeError(
                    f"stages takes functions from the Run to a stage, but {factory!r:.80} returned {stage!r:.80}. "
                    "For a stage that you already have, pass lambda run: stage."
                )
            run.stages.append(stage)
