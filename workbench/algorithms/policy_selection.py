"""TD7's pipeline."""

from typing import Any

from workbench.algorithms.pipelines import OffPolicyConfig, OffPolicyPipeline
from workbench.core.checks import Natural
from workbench.training.stages.policy_selector import PolicySelector


class PolicySelectionConfig(OffPolicyConfig):
    selection_episodes: Natural = 20
    """The training episodes that assess a policy checkpoint. With 0, the latest policy is always the greedy one."""
    selection_start: Natural = 750_000


class PolicySelectionPipeline(OffPolicyPipeline):
    """An `OffPolicyPipeline` with a `PolicySelector`."""

    config_class = PolicySelectionConfig

    def build_stages(self, agent: Any) -> list[Any]:
        stages, settings = super().build_stages(agent), self.settings
        if settings.selection_episodes:
            stages.append(PolicySelector(agent, settings.selection_episodes, settings.selection_start, settings.n_envs))
        return stages
