"""All that an agent needs to resume training, as a dictionary. `agent` is an `Agent`, whose module imports this one."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.agents.torch_optimizers import find_named_optimizers
from workbench.core.state import StateUpdate, check_keys, copy_state
from workbench.nets.optimizers import Optimizer

_SECTIONS = ("weights", "optimizers", "settings", "state")


def get_settings(agent: Any) -> dict[str, Any]:
    """The config fields that are attributes, as they were given. Modules are among the weights instead."""
    attributes = vars(agent)
    names = (
        name for name in agent.config_class.model_fields if name in attributes and name not in ("optimizer", "device")
    )
    return {name: attributes[name] for name in names if not isinstance(attributes[name], nn.Module)}


def copy_training_state(agent: Any) -> dict[str, Any]:
    optimizers = {name: optimizer.state_dict() for name, optimizer in find_named_optimizers(agent, Optimizer).items()}
    state = copy.deepcopy({"weights": agent.state_dict(), "optimizers": optimizers})
    return state | {"settings": get_settings(agent), "state": copy_state(agent)}


def load_training_state(agent: Any, state: Mapping[str, Any]) -> None:
    check_keys(state, _SECTIONS, "agent")
    weights, optimizers, update = agent.state_dict(), find_named_optimizers(agent, Optimizer), StateUpdate()
    for section, expected in {"weights": weights, "optimizers": optimizers, "settings": get_settings(agent)}.items():
        check_keys(state[section], expected, f"agent.{section}")
    for name, weight in weights.items():
        if (shape := getattr(state["weights"][name], "shape", ())) != getattr(weight, "shape", ()):
            raise ValueError(f"The saved {name} has shape {list(shape)}; expected {list(weight.shape)}")
    update.add_state(agent, state["state"], "agent")
    update.loads += [
        (optimizer, copy.deepcopy(state["optimizers"][name]), name) for name, optimizer in optimizers.items()
    ]
    update.apply()
    agent.load_state_dict(state["weights"])
    vars(agent).update(state["settings"])
    agent.invalidate_caches()
