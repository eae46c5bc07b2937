"""One file for each algorithm. Each default loss is a short function to copy and edit."""

from workbench.agents.alphazero import AlphaZero, alphazero_loss, game_model
from workbench.agents.base import Agent
from workbench.agents.compiled_step import compile_step
from workbench.agents.config import AgentConfig, LossSetting, NetworkSetting
from workbench.agents.dqn import DQN, dqn_loss
from workbench.agents.imitation import bc_loss
from workbench.agents.muzero import MuZero, muzero_loss
from workbench.agents.policy import Policy
from workbench.agents.ppo import PPO, ppo_loss
from workbench.agents.pqn import PQN, pqn_loss
from workbench.agents.rainbow import Rainbow, rainbow_loss
from workbench.agents.sac import SAC, sac_actor_loss, sac_critic_loss
from workbench.agents.stochastic_muzero import StochasticMuZero, stochastic_muzero_loss
from workbench.agents.td3 import TD3, td3_actor_loss, td3_critic_loss
from workbench.agents.td7 import TD7, td7_actor_loss, td7_critic_loss, td7_embedding_loss

__all__ = [
    "DQN",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TD7",
    "Agent",
    "AgentConfig",
    "AlphaZero",
    "LossSetting",
    "MuZero",
    "NetworkSetting",
    "Policy",
    "Rainbow",
    "StochasticMuZero",
    "alphazero_loss",
    "bc_loss",
    "compile_step",
    "dqn_loss",
    "game_model",
    "muzero_loss",
    "ppo_loss",
    "pqn_loss",
    "rainbow_loss",
    "sac_actor_loss",
    "sac_critic_loss",
    "stochastic_muzero_loss",
    "td3_actor_loss",
    "td3_critic_loss",
    "td7_actor_loss",
    "td7_critic_loss",
    "td7_embedding_loss",
]
