"""The algorithms that `experiment`, `sweep`, `load`, the Lab and the command line know by name."""

from collections.abc import Iterable

from workbench.agents import DQN, PPO, PQN, SAC, TD3, TD7, AlphaZero, MuZero, Rainbow
from workbench.agents.iql import IQL
from workbench.agents.rebrac import ReBRAC
from workbench.agents.stochastic_muzero import StochasticMuZero
from workbench.algorithms import model_free_presets, offline_presets, search_presets
from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.pipelines import OfflinePipeline, OffPolicyPipeline, OnPolicyPipeline, SearchPipeline
from workbench.algorithms.policy_selection import PolicySelectionPipeline
from workbench.core.checks import suggest_name

BUILT_IN = (
    Algorithm("dqn", DQN, OffPolicyPipeline, model_free_presets.DQN),
    Algorithm("sac", SAC, OffPolicyPipeline, model_free_presets.SAC),
    Algorithm("td3", TD3, OffPolicyPipeline, model_free_presets.TD3),
    Algorithm("ppo", PPO, OnPolicyPipeline, model_free_presets.PPO),
    Algorithm("pqn", PQN, OnPolicyPipeline, model_free_presets.PQN),
    Algorithm("rainbow", Rainbow, OffPolicyPipeline, model_free_presets.RAINBOW),
    Algorithm("td7", TD7, PolicySelectionPipeline, model_free_presets.TD7),
    Algorithm("iql", IQL, OfflinePipeline, offline_presets.IQL),
    Algorithm("rebrac", ReBRAC, OfflinePipeline, offline_presets.REBRAC),
    Algorithm("alphazero", AlphaZero, SearchPipeline, search_presets.ALPHAZERO),
    Algorithm("muzero", MuZero, SearchPipeline, search_presets.MUZERO),
    Algorithm("efficientzero", MuZero, SearchPipeline, search_presets.EFFICIENTZERO),
    Algorithm("sampled-efficientzero", MuZero, SearchPipeline, search_presets.SAMPLED_EFFICIENTZERO),
    Algorithm("gumbel-muzero", MuZero, SearchPipeline, search_presets.GUMBEL_MUZERO),
    Algorithm("stochastic-muzero", StochasticMuZero, SearchPipeline, search_presets.STOCHASTIC_MUZERO),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in BUILT_IN}


def register_algorithm(algorithm: Algorithm) -> Algorithm:
    """Make `algorithm` known by its name. It replaces an earlier one of yours, as when a cell runs again."""
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"register_algorithm takes a wb.Algorithm(name, agent_class, pipeline), not {algorithm!r:.80}")
    if any(algorithm.name == built_in.name for built_in in BUILT_IN):
        raise ValueError(f"{algorithm.name!r} is the name of a built-in algorithm; choose another")
    ALGORITHMS[algorithm.name] = algorithm
    return algorithm


def get_algorithm(algorithm: object) -> Algorithm:
    if isinstance(algorithm, Algorithm):
        return algorithm
    if (name := str(algorithm).lower()) not in ALGORITHMS:
        raise ValueError(
            f"Unknown algorithm {algorithm!r:.80}.{suggest_name(name, ALGORITHMS)} There are {', '.join(ALGORITHMS)}. "
            "Add your own with wb.register_algorithm(wb.Algorithm(name, agent_class, pipeline))."
        )
    return ALGORITHMS[name]


def list_code_settings() -> list[str]:
    """The settings of any registered algorithm that only Python can give."""
    return list(dict.fromkeys(name for algorithm in ALGORITHMS.values() for name in algorithm.code_settings))


def check_setting_names(algorithm: Algorithm, names: Iterable[str]) -> None:
    """Refuse a setting that `algorithm` does not have, naming the nearest one or the algorithms that do."""
    known = algorithm.list_setting_names()
    for name in (name for name in names if name not in known):
        if others := [other.name for other in ALGORITHMS.values() if name in other.list_setting_names()]:
            raise ValueError(f"{name!r} does not apply to {algorithm}; it is a setting of {', '.join(others)}")
        raise ValueError(f"Unknown setting {name!r}.{suggest_name(name, known)}")
