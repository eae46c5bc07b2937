"""PPO with 128 envs beside rejax, on equal work.

Both libraries collect 64 steps from each env and train for 2 epochs of 8 minibatches, with separate 64x64 tanh
networks and observation normalisation. rejax compiles its gymnax env and its learner into one program. Compilation is
excluded for both. A step that only resets an env, in next-step autoreset mode, is not counted.

The cases with slow envs compare `vectorization` modes on PPO's default settings, with one epoch.
"""

from functools import partial

import race

ENV_COUNT, ROLLOUT_LENGTH, EPOCHS, MINIBATCH_COUNT, HIDDEN = 128, 64, 2, 8, (64, 64)
ROLLOUT_SIZE, ROLLOUTS_PER_CALL = ENV_COUNT * ROLLOUT_LENGTH, 4


def create_vector_pendulum():
    """Pendulum as a user would write it with NumPy."""
    import numpy as np
    from gymnasium import spaces, vector

    class VectorPendulum(vector.VectorEnv):
        metadata = {"autoreset_mode": vector.AutoresetMode.NEXT_STEP}
        num_envs = ENV_COUNT
        single_observation_space = spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8]))
        single_action_space = spaces.Box(-2, 2, (1,))
        observation_space = vector.utils.batch_space(single_observation_space, num_envs)
        action_space = vector.utils.batch_space(single_action_space, num_envs)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.angle, self.velocity = self.np_random.uniform([[-np.pi], [-1]], [[np.pi], [1]], (2, self.num_envs))
            self.step_count = 0
            return self.get_observation(), {}

        def step(self, action):
            terminated = np.zeros(self.num_envs, bool)
            if self.step_count == 200:
                return self.reset()[0], np.zeros(self.num_envs), terminated, terminated, {}
            torque, error = action[:, 0], (self.angle + np.pi) % (2 * np.pi) - np.pi
            cost = error**2 + 0.1 * self.velocity**2 + 0.001 * torque**2
            self.velocity = np.clip(self.velocity + 0.05 * (15 * np.sin(self.angle) + 3 * torque), -8, 8)
            self.angle, self.step_count = self.angle + 0.05 * self.velocity, self.step_count + 1
            return self.get_observation(), -cost, terminated, np.full(self.num_envs, self.step_count == 200), {}

        def get_observation(self):
            return np.stack((np.cos(self.angle), np.sin(self.angle), self.velocity), 1, dtype=np.float32)

    return VectorPendulum()


def create_workbench_run(env):
    import workbench as wb

    settings = {"steps_per_collect": ROLLOUT_LENGTH, "epochs": EPOCHS, "batch_size": ROLLOUT_SIZE // MINIBATCH_COUNT}
    return wb.experiment("ppo", env, n_envs=ENV_COUNT, hidden=HIDDEN, normalize=True, **settings)


def set_up_workbench(env):
    step_count = ROLLOUTS_PER_CALL * ROLLOUT_SIZE
    return partial(create_workbench_run(env).train, step_count, progress=False), step_count


def create_slow_env():
    """CartPole with a fixed amount of Python work in each step."""
    import gymnasium as gym

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward + 0 * sum(range(50_000)))


def set_up_slow_envs(env, vectorization):
    import workbench as wb

    run = wb.experiment("ppo", env, vectorization=vectorization, steps_per_collect=32, epochs=1)
    return partial(run.train, 256, progress=False), 256


def set_up_rejax(env_id):
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env=env_id,
        num_envs=ENV_COUNT,
        num_steps=ROLLOUT_LENGTH,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCH_COUNT,
        normalize_observations=True,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": HIDDEN},
    )
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(0))

    def train_rollouts(state):
        return jax.lax.fori_loop(0, ROLLOUTS_PER_CALL, lambda _, state: algorithm.train_iteration(state), state)

    compiled = jax.jit(train_rollouts)

    def work():
        nonlocal state
        state = jax.block_until_ready(compiled(state))

    work()  # a second compilation follows if the first call changes a weak dtype of `state`
    return work, ROLLOUTS_PER_CALL * ROLLOUT_SIZE


CASES = {
    "CartPole-v1 by id": {
        "workbench": partial(set_up_workbench, "CartPole-v1"),
        "rejax": partial(set_up_rejax, "CartPole-v1"),
    },
    "Pendulum, NumPy vector env": {
        "workbench": partial(set_up_workbench, create_vector_pendulum),
        "rejax": partial(set_up_rejax, "Pendulum-v1"),
    },
}
TARGETS = dict.fromkeys(CASES, "2x rejax")
CASES |= {
    name: {"workbench": partial(set_up_slow_envs, env, mode), "sync": partial(set_up_slow_envs, env, "sync")}
    for name, env, mode in (
        ("Humanoid-v5, auto", "Humanoid-v5", "auto"),
        ("Slow Python env, async", create_slow_env, "async"),
    )
}

if __name__ == "__main__":
    race.main(__file__, CASES, TARGETS, "Microseconds an env step", rounds=5, seconds=0.4)
