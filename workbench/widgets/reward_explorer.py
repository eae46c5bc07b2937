"""Shows what a run's reward signals pay for."""

from typing import Any

import numpy as np

from workbench.plots.rewards import PROBABILITY_EDGES, draw_reward_trace, trace_rewards
from workbench.plots.style import Figure
from workbench.training.run import Run
from workbench.widgets.panel import Panel, bundle_scripts, pack_curve


class RewardExplorer(Panel):
    """Along a greedy episode, the env's reward beside each signal's, and each discriminator's view of the steps."""

    _esm = bundle_scripts("histogram", "reward_explorer")
    actions = ("play_episode",)

    def __init__(self, run: Run, seed: int = 0, env: Any = None) -> None:
        trace = trace_rewards(run, seed, env)
        super().__init__(run.name)
        self.run, self.seed, self.trace, self._env = run, seed, trace, env
        self.refresh()

    def play_episode(self, seed: int) -> None:
        """Show the episode of `seed`, with the agent and the signals as they are now."""
        self.trace, self.seed = trace_rewards(self.run, seed, self._env), seed
        self.refresh()

    def figure(self) -> Figure:
        return draw_reward_trace(self.trace)

    def refresh(self) -> None:
        rewards, centres = self.trace.rewards, (PROBABILITY_EDGES[1:] + PROBABILITY_EDGES[:-1]) / 2
        self.state = {
            "title": self.trace.title,
            "seed": self.seed,
            "length": len(rewards["env"]),
            "curves": [
                pack_curve(name, (np.arange(len(values)), values)) | {"sum": float(values.sum())}
                for name, values in rewards.items()
            ],
            "histograms": [
                {"title": f"{name}: probability of the expert", "centres": centres.tolist(), "shares": shares.tolist()}
                for name, shares in self.trace.frequencies.items()
            ],
        }
