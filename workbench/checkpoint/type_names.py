"""The type names in a checkpoint. They are part of the format, and stay as they are when a class is renamed."""

from functools import partial
from inspect import isclass, ismodule, isroutine
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import xxhash

from workbench import agents, replay
from workbench.agents.recall import PolicyState
from workbench.core.batch import iterate_leaves
from workbench.core.introspection import get_package
from workbench.core.space_json import describe_space
from workbench.demos import Demonstrations
from workbench.envs.action_log import ActionLog
from workbench.envs.frames import FrameStack
from workbench.envs.games import Game, Rules
from workbench.envs.in_a_row import ConnectFour, InARow, TicTacToe
from workbench.envs.self_play import _SelfPlayEnvs
from workbench.nets import (
    boards,
    chance_model,
    embeddings,
    encoders,
    heads,
    inputs,
    latent,
    mlp,
    noisy,
    optimizers,
    recurrent,
    scaling,
    world_model,
)

_TYPE_NAMES: dict[Any, str] = {
    agents.DQN: "wb.DQN",
    agents.SAC: "wb.SAC",
    agents.TD3: "wb.TD3",
    agents.PPO: "wb.PPO",
    agents.AlphaZero: "wb.AlphaZero",
    agents.MuZero: "wb.MuZero",
    agents.Policy: "wb.Policy",
    PolicyState: "wb.PolicyState",
    replay.ReplayBuffer: "wb.ReplayBuffer",
    replay.PrioritizedReplayBuffer: "wb.PrioritizedReplayBuffer",
    replay.DequeBuffer: "wb.DequeBuffer",
    replay.Hindsight: "wb.Hindsight",
    ActionLog: "wb.ActionLog",
    FrameStack: "wb.FrameStack",
    InARow: "wb.InARow",
    TicTacToe: "wb.TicTacToe",
    ConnectFour: "wb.ConnectFour",
    _SelfPlayEnvs: "wb.SelfPlayEnvs",
    boards.BoardEncoder: "wb.BoardEncoder",
    embeddings.Embedder: "wb.Embedder",
    embeddings.EmbeddingActor: "wb.EmbeddingActor",
    embeddings.EmbeddingCritics: "wb.EmbeddingCritics",
    encoders.Encoder: "wb.Encoder",
    encoders._VectorEncoder: "wb.VectorEncoder",
    encoders._OneHotEncoder: "wb.OneHotEncoder",
    encoders._ImageEncoder: "wb.ImageEncoder",
    encoders._ChannelNorm: "wb.ChannelNorm",
    heads.MLPNetwork: "wb.MLPNetwork",
    heads.Dueling: "wb.Dueling",
    heads.Critics: "wb.Critics",
    heads.ActorCritic: "wb.ActorCritic",
    heads.ClonedActorCritic: "wb.ClonedActorCritic",
    heads.Ensemble: "wb.Ensemble",
    inputs.Inputs: "wb.Inputs",
    inputs.Normaliser: "wb.Normaliser",
    latent.Representation: "wb.Representation",
    latent.Dynamics: "wb.Dynamics",
    latent.Prediction: "wb.Prediction",
    latent.Flatten: "wb.Flatten",
    latent.Planes: "wb.Planes",
    latent.ConvRepresentation: "wb.ConvRepresentation",
    latent.ConvDynamics: "wb.ConvDynamics",
    latent.RewardHead: "wb.RewardHead",
    mlp.MLP: "wb.MLP",
    noisy.NoisyLinear: "wb.NoisyLinear",
    noisy.RainbowNetwork: "wb.RainbowNetwork",
    optimizers.Adam: "wb.Adam",
    optimizers.Target: "wb.Target",
    recurrent.RecurrentEncoder: "wb.RecurrentEncoder",
    scaling.RangeScaler: "wb.RangeScaler",
    chance_model.ChanceModel: "wb.ChanceModel",
    world_model.WorldModel: "wb.WorldModel",
}
"""A class that is not listed here, such as a stage, has its type name in the class attribute `state_type`."""


def describe_type(value: Any) -> str:
    """The type name of `value`, with the sizes that must match. It is the same in any process and any module."""
    match value:
        case None:
            return "missing"
        case torch.Tensor():
            return f"a tensor of {value.dtype} {list(value.shape)}"
        case gym.Space():
            return f"the space {describe_space(value)}"
        case Rules():
            return describe_type(value.game)
        case Game():
            rules = f", {value.line} in a row" if isinstance(value, InARow) else ""
            start = np.asarray(value.start()).tolist()
            return f"{_get_type_name(type(value))} with {value.actions} moves{rules} from {start}"
        case Demonstrations():
            digest = xxhash.xxh64()
            for _, leaf in iterate_leaves((value.observations, value.actions, value.lengths)):
                digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
            return f"{value.steps:,} steps of demonstrations ({digest.hexdigest()})"
        case replay.ReplayBuffer():
            return f"{_get_type_name(type(value))}({value.capacity}, stack={value.stack}, n_envs={value.n_envs})"
        case partial():
            return f"partial({describe_type(value.func)})"
        case list() | tuple():
            return f"a {type(value).__name__} of {len(value)}"
    return _get_type_name(value if isroutine(value) or isclass(value) or ismodule(value) else type(value))


def _get_type_name(definition: Any) -> str:
    if get_package(definition) != "workbench":
        return definition.__name__
    return _TYPE_NAMES.get(definition) or vars(definition).get("state_type") or f"wb.{definition.__name__}"
