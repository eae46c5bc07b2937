"""Env stepping and the built-in tasks. Importing this package registers their ids."""

import gymnasium as gym

from workbench.envs.bit_flip import BitFlip
from workbench.envs.catch import Catch
from workbench.envs.experts import scripted_expert
from workbench.envs.maze import Maze
from workbench.envs.patches import install_patches
from workbench.envs.t_maze import TMaze

__all__ = ["BitFlip", "Catch", "Maze", "TMaze", "scripted_expert"]

gym.register("workbench/BitFlip-v0", "workbench.envs:BitFlip")
gym.register("workbench/Catch-v0", "workbench.envs:Catch")
gym.register("workbench/Maze-v0", "workbench.envs:Maze", max_episode_steps=50)
gym.register("workbench/Obstacle-v0", "workbench.envs.obstacle:Obstacle", max_episode_steps=30)
gym.register("workbench/TMaze-v0", "workbench.envs:TMaze")
gym.register("workbench/ConnectFour-v0", "workbench.envs.self_play:GameEnv", kwargs={"game": "connect-four"})
gym.register("workbench/TicTacToe-v0", "workbench.envs.self_play:GameEnv", kwargs={"game": "tic-tac-toe"})
install_patches()
