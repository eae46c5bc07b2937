"""Parallelised Q-network (Gallici et al. 2025): Q(λ) with LayerNorm, without replay or a target network."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from workbench.agents.batches import evaluate_rollout
from workbench.agents.config import LossSetting, Metrics
from workbench.agents.q_learning import QLearningAgent, QLearningConfig
from workbench.core.batch import Batch
from workbench.core.returns import advantages
from workbench.core.spaces import get_stored_mask


def pqn_loss(agent: PQN, batch: Batch) -> tuple[Tensor, Metrics]:
    """(Q(s, a) - G)² / 2. `batch` has `obs`, `action` [B] counted from 0, and the λ-returns G as `returns` [B]."""
    q = agent.network(batch.obs).gather(1, batch.action.unsqueeze(1)).squeeze(1)
    return 0.5 * (q - batch.returns).square().mean(), {"q": q}


class PQNConfig(QLearningConfig):
    loss: LossSetting = pqn_loss
    dueling: bool = False
    layer_norm: bool = True


class PQN(QLearningAgent):
    """For one discrete choice and many envs. `PQNConfig` has its arguments."""

    state_type = "wb.PQN"
    capturable = True
    config_class, is_on_policy = PQNConfig, True

    def prepare(self, rollout: Batch, successor: np.ndarray, gae_lambda: float) -> Batch:
        """Add G_t = r_t + γ (λ G_{t+1} + (1 - λ) max_a Q(s_{t+1}, a)) (Peng and Williams 1996), over legal actions."""
        steps = Batch(obs=rollout.obs, next_obs=rollout.next_obs)
        for name, key in {"mask": "acting_mask", "next_mask": "action_mask"}.items():
            if key in rollout.get("info", ()):
                steps[name] = get_stored_mask(rollout.info, key)
        value, next_value = evaluate_rollout(self._predict_max_q, steps, successor)
        # G is GAE plus V, for V = max Q.
        returns = value + advantages(rollout.reward, rollout.discount, value, next_value, successor, gae_lambda)
        return Batch(obs=rollout.obs, action=rollout.action, returns=returns)

    def _predict_max_q(self, steps: Batch) -> np.ndarray:
        """[1, B], at `next_obs` if `steps` has it."""
        prefix = "next_" if "next_obs" in steps else ""
        q = self.predict_q(steps[f"{prefix}obs"])
        # The minimum, not -inf, because a terminal state may allow no action.
        return np.where(steps.get(f"{prefix}mask", True), q, q.min()).max(1)[None]
