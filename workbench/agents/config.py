"""An agent's settings, declared once as a pydantic model: it gives keywords, flags, form fields and sliders."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from workbench.core.batch import Batch
from workbench.core.checks import Count, Natural, Positive, Widths
from workbench.core.tunable import LearningRate, find_marker, get_field_type
from workbench.execution.guards.attribute_reads import ReportsAttributeReads
from workbench.nets.optimizers import AdamConfig, OptimizerFactory

Loss = Callable[[Any, Batch], Any]
"""`(agent, batch) -> loss` or `-> (loss, metrics)`. The metric `td_error` [B] gives the priorities."""
Metrics = dict[str, Any]
Device = str | torch.device


class Code(Enum):
    """Marks a setting that only Python can give: it is no flag or form field, and a checkpoint does not hold it."""

    NETWORK = auto()
    """`experiment` also takes a class or a function without arguments, and calls it under the run's seed."""
    LOSS = auto()
    OTHER = auto()


NetworkSetting = Annotated[nn.Module | None, Code.NETWORK]
OptimizerSetting = AdamConfig | OptimizerFactory
LossSetting = Annotated[Loss, Code.LOSS]


class BaseAgentConfig(ReportsAttributeReads, BaseModel):
    """The settings of every agent."""

    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True)

    hidden: Widths = (64, 64)
    lr: LearningRate = 1e-3
    optimizer: OptimizerSetting = AdamConfig()
    max_grad_norm: Positive | None = None
    device: Device = "cpu"
    compile: bool = False
    bf16: bool = False
    seed: Natural | None = None


class AgentConfig(BaseAgentConfig):
    """Subclass it to add the settings of your own agent, or to change these defaults."""

    normalize: bool = False
    stack: Count = 1


def get_code_settings(config_class: type[BaseModel]) -> dict[str, Code]:
    markers = {name: find_marker(get_field_type(config_class, name), Code) for name in config_class.model_fields}
    return {name: marker for name, marker in markers.items() if marker is not None}
