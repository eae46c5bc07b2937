"""A reinforcement-learning research workbench for Jupyter. Names are imported on first use."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench import envs as envs  # registers the built-in tasks with Gymnasium
from workbench.core import display as _display

if TYPE_CHECKING:
    from workbench.agents import *  # noqa: F403
    from workbench.agents.rewards import *  # noqa: F403
    from workbench.assembly import continue_online as continue_online
    from workbench.assembly import experiment as experiment
    from workbench.assembly import load as load
    from workbench.core.evaluation import Evaluation as Evaluation
    from workbench.demos import *  # noqa: F403
    from workbench.imitation import *  # noqa: F403
    from workbench.probes import *  # noqa: F403
    from workbench.replay import *  # noqa: F403
    from workbench.search import *  # noqa: F403
    from workbench.studies import *  # noqa: F403
    from workbench.training.context import Context as Context
    from workbench.training.context import Stage as Stage
    from workbench.training.history.history import History as History
    from workbench.training.run import Run as Run
    from workbench.training.session import Session as Session
    from workbench.training.stages.checkpointer import Checkpointer as Checkpointer
    from workbench.training.stages.collector import Collector as Collector
    from workbench.training.stages.evaluator import Evaluator as Evaluator
    from workbench.training.stages.learners import Trainer as Trainer
    from workbench.training.stages.off_policy import HERLearner as HERLearner
    from workbench.training.stages.off_policy import OffPolicyLearner as OffPolicyLearner
    from workbench.training.stages.offline import OfflineLearner as OfflineLearner
    from workbench.training.stages.on_policy import OnPolicyLearner as OnPolicyLearner
    from workbench.training.stages.planning import Reanalyser as Reanalyser
    from workbench.training.stages.planning import SequenceLearner as SequenceLearner
    from workbench.widgets import Lab as Lab

__version__ = "0.3.0"

_EXPORTS = {
    "assembly": "continue_online experiment load",
    "studies": "Estimate Study interquartile_mean load_study probability_of_improvement sweep",
    "studies.tournament": "Tournament run_tournament",
    "probes": "ProbeReport check_algorithm",
    "widgets": "Lab",
    "core.array_files": "FileFormatError",
    "core.batch": "Batch",
    "core.checks": "NonFiniteError",
    "core.collation": "collate",
    "core.returns": "advantages",
    "core.schedules": "Cosine Linear",
    "core.tunable": "Tunable",
    "nets.optimizers": "AdamConfig",
    "agents.config": "AgentConfig LossSetting NetworkSetting OptimizerSetting",
    "nets.distributions": "sample_squashed_gaussian",
    "agents.dqn": "DQNConfig",
    "agents.sac": "SACConfig",
    "agents.td3": "TD3Config",
    "agents.ppo": "PPOConfig",
    "agents.pqn": "PQN PQNConfig pqn_loss",
    "agents.rainbow": "Rainbow RainbowConfig rainbow_loss",
    "agents.td7": "TD7 TD7Config td7_actor_loss td7_critic_loss td7_embedding_loss",
    "algorithms.policy_selection": "PolicySelectionPipeline",
    "algorithms.algorithm": "Algorithm",
    "algorithms.registry": "register_algorithm",
    "algorithms.pipelines": "OffPolicyPipeline OfflinePipeline OnPolicyPipeline Pipeline SearchPipeline",
    "core.support": "Support inverse_scalar_transform scalar_transform",
    "search": "PUCT Gaussian Gumbel Root SearchResult Step Subtree Tree mcts sampled_actions value_prefix",
    "envs.games": "Game",
    "envs.game_2048": "Game2048",
    "envs.external_games": "OpenSpielGame PettingZooGame",
    "envs.in_a_row": "ConnectFour InARow TicTacToe",
    "envs.self_play": "GameEnv SelfPlay",
    "agents.alphazero": "AlphaZero AlphaZeroConfig alphazero_loss game_model",
    "agents.compiled_step": "compile_step",
    "agents.stochastic_muzero": "StochasticMuZero StochasticMuZeroConfig stochastic_muzero_loss",
    "agents.muzero": "MuZero MuZeroConfig muzero_loss",
    "training.stages.planning": "Reanalyser SequenceLearner",
    "replay": "DequeBuffer Hindsight PrioritizedReplayBuffer Record Relabeller Relabelling ReplayBuffer Window",
    "demos": "Demonstrations load_demonstrations",
    "agents.iql": "IQL IQLConfig iql_loss",
    "agents.rebrac": "ReBRAC ReBRACConfig rebrac_actor_loss rebrac_critic_loss",
    "agents.rewards": "GAIL RND Curiosity",
    "training.reward_mixer": "RewardMixer",
    "agents.imitation": "bc_loss",
    "agents.policy": "Policy",
    "imitation.bc_module": "BCModule",
    "imitation.cloning": "clone dagger",
    "imitation.comparison": "Comparison compare_actions",
    "algorithms.mlagents": "TrainerConfig load_trainer_config",
    "imitation.recording": "evaluate record",
    "nets": "MLP Encoder RecurrentEncoder",
    "envs": "BitFlip Catch Maze TMaze scripted_expert",
    "agents": ("Agent DQN PPO SAC TD3 dqn_loss ppo_loss sac_actor_loss sac_critic_loss td3_actor_loss td3_critic_loss"),
    "training.stages.checkpointer": "Checkpointer",
    "training.context": "Context Stage",
    "core.evaluation": "Evaluation",
    "training.stages.evaluator": "Evaluator",
    "training.history.history": "History",
    "training.run": "Run",
    "training.session": "Session",
    "training.stages.collector": "Collector",
    "training.stages.learners": "Trainer",
    "training.stages.off_policy": "HERLearner OffPolicyLearner",
    "training.stages.offline": "OfflineLearner",
    "training.dataset_mixer": "DatasetMixer",
    "training.stages.on_policy": "OnPolicyLearner",
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name in ("plots", "widgets"):
        return import_module(f"workbench.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_without_gc(f"workbench.{_MODULE_BY_NAME[name]}"), name)
    return value


def _import_without_gc(module: str) -> Any:
    """With the garbage collector paused: its passes over torch's objects would take a quarter of the time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if was_collecting:
            if not gc.get_freeze_count():  # the pair makes the new objects old without a pass
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def __dir__() -> list[str]:
    return [*__all__, "plots", "widgets"]


_display.hook.create_widget = lambda subject: import_module("workbench.displays").create_widget(subject)
_display.hook.show_training = lambda session: import_module("workbench.displays").show_training(session)
_display.hook.show_sweep = lambda study: import_module("workbench.displays").show_sweep(study)
_display.hook.plot_study = lambda study, *options: import_module("workbench.plots").study(study, *options)
