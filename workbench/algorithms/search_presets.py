"""The presets of the agents that search. The MuZero variants are one agent with different parts turned on."""

from workbench.algorithms.pipelines import Preset
from workbench.core.schedules import Linear
from workbench.search import PUCT

_SELF_PLAY: Preset = {"n_envs": 64, "updates_per_collect": 2, "batch_size": 128, "warmup_steps": 0, "opening_moves": 6}
_SELF_PLAY |= {"capacity": 100_000, "eval_every": 10_000, "eval_episodes": 20}
_PUZZLE = {"gamma": 0.97}  # without a discount, a cycle would look as good as a solution

ALPHAZERO: dict[str, Preset] = {
    "default": _SELF_PLAY | {"n_step": 8, "solve": True},
    "puzzle": _PUZZLE,
    "Game2048": {"gamma": 0.97, "value_scale": 50, "hidden": (256, 128), "lr": 1e-3, "n_step": 1, "simulations": 8}
    | {"n_envs": 128, "batch_size": 256, "updates_per_collect": 4, "opening_moves": 0}
    | {"eval_every": 200_000, "eval_episodes": 10},
    "TicTacToe": {"lr": Linear(4e-3, 3e-4, 40_000), "updates_per_collect": 3},
    "ConnectFour": {
        "n_envs": 256,
        "updates_per_collect": 3,
        "batch_size": 256,
        "capacity": 400_000,
        "lr": Linear(3e-3, 1e-4, 1_200_000),
        "hidden": (192, 128),
        "simulations": 64,
        "opening_moves": 14,
        "gamma": 0.99,
        "eval_every": 100_000,
    },
}

_DEFAULT: Preset = {"n_envs": 16, "updates_per_collect": 2, "batch_size": 128, "n_step": 10, "warmup_steps": 400}
_DEFAULT |= {"capacity": 200_000, "normalize": True, "reanalyse": 2}
_EFFICIENT = _DEFAULT | {"consistency_coef": 2, "value_prefix": True}
_FAMILY: dict[str, Preset] = {
    "game": _SELF_PLAY
    | {"gamma": 1, "n_step": 1, "unroll": 3, "bins": 11, "hidden": (128,), "latent_size": 64, "simulations": 16}
    | {"normalize": False, "reanalyse": 0, "epsilon": 0.15, "opening_moves": 5, "updates_per_collect": 3},
    "puzzle": _PUZZLE,
    "continuous": {"rule": "gumbel", "samples": 8, "simulations": 16, "unroll": 3, "n_step": 5, "hidden": (128,)}
    | {"n_envs": 8, "updates_per_collect": 4, "reanalyse": 4},
    "image": {"capacity": 50_000, "batch_size": 32, "unroll": 3, "lr": 1e-3, "reanalyse": 1},
    "Pendulum-v1": {"gamma": 0.97},
    "TicTacToe": {"lr": Linear(4e-3, 2e-4, 150_000)},
}
# With less noise, PUCT never returns to a good move that its prior has given up.
_PUCT_GAME = _FAMILY["game"] | {"simulations": 32, "rule": PUCT(2, noise_fraction=0.5, noise_alpha=1)}

# Without the consistency loss, reanalysis under PUCT feeds the prior its own mistakes.
MUZERO: dict[str, Preset] = _FAMILY | {
    "default": _DEFAULT | {"reanalyse": 0, "updates_per_collect": 3},
    "game": _PUCT_GAME,
}
EFFICIENTZERO: dict[str, Preset] = _FAMILY | {"default": _EFFICIENT, "game": _PUCT_GAME}
SAMPLED_EFFICIENTZERO: dict[str, Preset] = _FAMILY | {"default": _EFFICIENT | {"samples": 8, "rule": "gumbel"}}
# An action and its chance outcome take a simulation each.
STOCHASTIC_MUZERO: dict[str, Preset] = _FAMILY | {
    "default": _DEFAULT | {"rule": "gumbel", "simulations": 24, "reanalyse": 1, "unroll": 3},
    "game": _FAMILY["game"] | {"simulations": 24},
    "continuous": {},
}
GUMBEL_MUZERO: dict[str, Preset] = _FAMILY | {"default": _DEFAULT | {"rule": "gumbel", "simulations": 8}}
