"""Whole training loops beside Stable-Baselines3, SBX and RLtools, on equal work.

Each library runs the same networks, batch and updates for each env step, past its warm-up. SB3 runs with one
torch thread and with two. "compiled" and "custom" have a user's loss, with and without `compile=True`.
"user agent" is DQN written on the public API, with `compile=True`.
"""

import sys
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from typing import Annotated

import race

SETTINGS = {
    "DQN 64x64": ("dqn", "CartPole-v1", 64, 64, 500),
    "SAC 64x64": ("sac", "Pendulum-v1", 64, 256, 100),
    "SAC 256x256": ("sac", "Pendulum-v1", 256, 256, 50),
    "TD3 64x64": ("td3", "Pendulum-v1", 64, 256, 100),
    "PPO 64x64": ("ppo", "CartPole-v1", 64, 64, 2048),
}
WARMUP = 300


def create_user_algorithm():
    """The built-in DQN of these cases, as a notebook would write it."""
    import numpy as np
    import torch
    from torch import nn

    import workbench as wb

    class UserConfig(wb.AgentConfig):
        epsilon: Annotated[float, wb.Tunable(0, 1)] = 0.05
        reward_scale: Annotated[float, wb.Tunable(0, 10)] = 1.0
        delta: float = 1.0
        double: bool = False
        target_every: int = 100
        max_grad_norm: float | None = 10.0

    class UserDQN(wb.Agent):
        config_class = UserConfig

        def build_networks(self):
            sizes = [*self.observation_space.shape, *self.hidden]
            layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
            self.network = nn.Sequential(*layers, nn.Linear(sizes[-1], self.action_space.n))
            self.target, self.optimizer = self.create_target(self.network), self.create_optimizer(self.network)

        def greedy(self, obs, mask=None):
            return self.actions.decode_scores(self.run_inference(self.network, obs), mask)

        def explore(self, obs, mask=None):
            is_random = self.rng.random(len(obs)) < self.config.epsilon
            actions = self.greedy(obs, mask)
            return np.where(is_random, self.random_actions(len(obs), mask), actions) if is_random.any() else actions

        def train_step(self, batch):
            with torch.no_grad():
                next_q = self.target(batch.next_obs)
                scores = self.network(batch.next_obs) if self.config.double else next_q
                next_value = next_q.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)
                target = self.get_scalar("reward_scale") * batch.reward + batch.discount * next_value
            q = self.network(batch.obs).gather(1, batch.action.unsqueeze(1)).squeeze(1)
            loss = (batch.weight * nn.functional.huber_loss(q, target, reduction="none", delta=self.delta)).mean()
            return self.apply_gradients((loss, {"q": q, "td_error": target - q.detach()}))

        def update(self, batch):
            metrics = super().update(batch)
            if self.updates % self.target_every == 0:
                self.target.update_weights(1.0)
            return metrics

    return wb.Algorithm("user-dqn", UserDQN, wb.OffPolicyPipeline)


def workbench(algorithm, env, width, batch, steps, custom=False, is_user_agent=False, **settings):
    import workbench as wb

    options = {"n_envs": 1, "steps_per_collect": 1, "updates_per_collect": 1, "n_step": 1, "warmup_steps": WARMUP}
    if algorithm == "dqn":
        options |= {"double": False, "dueling": False, "epsilon": 0.05, "target_every": 100, "normalize": False}
    if algorithm == "ppo":
        options = {"n_envs": 8, "steps_per_collect": 256, "epochs": 10, "normalize": False}
    if is_user_agent:
        algorithm = create_user_algorithm()
        del options["dueling"]
    run = wb.experiment(algorithm, env, hidden=(width, width), batch_size=batch, **options, **settings)
    if custom:
        default = run.agent.loss
        run.agent.loss = lambda agent, batch: default(agent, batch)
    run.train(0 if algorithm == "ppo" else WARMUP, progress=False)
    return lambda: run.train(steps, progress=False), steps


def peer(library, threads, algorithm, env, width, batch, steps, device="cpu"):
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    options = {"train_freq": 1, "gradient_steps": 1, "learning_starts": WARMUP}
    network = {"net_arch": [width, width]}
    if algorithm == "dqn":
        options |= {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05, "target_update_interval": 100}
    if algorithm == "ppo":
        env, options = make_vec_env(env, 8), {"n_steps": 256, "n_epochs": 10}
    kind = getattr(__import__(library), algorithm.upper())
    model = kind("MlpPolicy", env, batch_size=batch, policy_kwargs=network, seed=0, device=device, **options)
    model.learn(WARMUP)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def set_up_rltools(env, width, batch, steps):
    """RLtools compiles its C++ loop at first use, and calls the same Gymnasium env."""
    import gymnasium as gym
    from rltools import SAC

    def create_env():
        return gym.wrappers.RescaleAction(gym.make(env), -1.0, 1.0)

    options = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width, "ACTOR_BATCH_SIZE": batch}
    options |= {"CRITIC_BATCH_SIZE": batch, "N_WARMUP_STEPS": WARMUP, "STEP_LIMIT": 1_000_000}
    with redirect_stdout(sys.stderr):  # stdout carries the timings
        state = SAC(create_env, enable_evaluation=False, **options).State(0)
    for _ in range(WARMUP):
        state.step()
    return lambda: [state.step() for _ in range(steps)], steps


CASES = {
    name: {
        "workbench": partial(workbench, *setting),
        "compiled": partial(workbench, *setting, custom=True, compile=True),
        "custom": partial(workbench, *setting, custom=True),
        "sb3 1 thread": partial(peer, "stable_baselines3", 1, *setting),
        "sb3 2 threads": partial(peer, "stable_baselines3", 2, *setting),
        "sbx": partial(peer, "sbx", 1, *setting),
    }
    for name, setting in SETTINGS.items()
}
CASES["SAC 64x64, batch 100"] = {
    "workbench": partial(workbench, "sac", "Pendulum-v1", 64, 100, 200),
    "rltools": partial(set_up_rltools, "Pendulum-v1", 64, 100, 200),
}
CASES["SAC 256x256"]["bf16"] = partial(workbench, *SETTINGS["SAC 256x256"], bf16=True)
CASES["DQN 64x64"]["user agent"] = partial(workbench, *SETTINGS["DQN 64x64"], is_user_agent=True, compile=True)
TARGETS = dict.fromkeys(SETTINGS, "2x the fastest peer") | {"SAC 64x64, batch 100": "1.25x rltools"}

if __name__ == "__main__":
    if "--serve" not in sys.argv:  # RLtools' environment has no torch
        import torch

        if not torch.cpu.get_capabilities().get("avx512_bf16"):  # it would be emulated, and far slower
            del CASES["SAC 256x256"]["bf16"]
    race.main(__file__, CASES, TARGETS, "Microseconds an env step", rounds=5, seconds=0.5)
