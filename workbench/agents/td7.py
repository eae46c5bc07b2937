"""TD7 (Fujimoto et al. 2023): TD3 with state-action embeddings, LAP, clipped targets and policy checkpoints."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from workbench.agents.config import Loss, LossSetting, Metrics
from workbench.agents.td3 import TD3, TD3Config
from workbench.core.batch import Batch
from workbench.core.checks import Count, Fraction
from workbench.core.state import make_state_keys
from workbench.core.tunable import Tunable
from workbench.nets.embeddings import Embedder, EmbeddingActor, EmbeddingCritics


def td7_embedding_loss(agent: TD7, batch: Batch) -> Tensor:
    """(g(f(s), a) - f(s'))², without a gradient through f(s')."""
    with torch.no_grad():
        target = agent.embedder(batch.next_obs)
    return (agent.embedder.embed_action(agent.embedder(batch.obs), batch.action) - target).square().mean()


def td7_critic_loss(agent: TD7, batch: Batch) -> tuple[Tensor, Metrics]:
    """Σ Huber(Q(s, a) - y), with y = r + γ clip(min Q'(s', π'(s') + ε)) to `agent.value_range`.

    The priority is max(|δ|, 1), which pairs with the Huber loss (LAP, Fujimoto et al. 2020). The metric `target` [B]
    widens `value_range` at the next target update.
    """
    with torch.no_grad():
        value = agent.critic_target(batch.next_obs, agent.target_action(batch.next_obs)).amin(0)
        target = batch.reward + batch.discount * value.clamp(*agent.value_range.unbind())
    q = agent.critic(batch.obs, batch.action)
    loss = (batch.weight * huber_loss(q, target.expand_as(q), reduction="none").sum(0)).mean()
    return loss, {"q": q, "target": target, "td_error": (q.detach() - target).abs().amax(0).clamp(min=1)}


def td7_actor_loss(agent: TD7, batch: Batch) -> Tensor:
    """-Q(s, π(s)), averaged over the critics, plus `action_penalty` times the mean squared action."""
    action = agent.actor(batch.obs).tanh()
    return agent.action_penalty * action.square().mean() - agent.critic(batch.obs, action).mean()


class TD7Config(TD3Config):
    loss: LossSetting = td7_critic_loss
    actor_loss: LossSetting = td7_actor_loss
    embedding_loss: LossSetting = td7_embedding_loss
    target_every: Annotated[Count, Tunable(1, 5000, log=True)] = 250
    """Updates between refreshes of the targets, of the frozen embedder, and of `value_range`."""
    tau: Annotated[Fraction, Tunable(1e-3, 1, log=True)] = 1.0


class TD7(TD3):
    """For continuous actions with bounds. `TD7Config` has its arguments.

    The default actor and critic contain a frozen copy of `embedder`, so their targets contain the copy before it.
    """

    state_type = "wb.TD7"
    state_keys = TD3.state_keys | make_state_keys("has_candidate", "has_checkpoint")
    capturable = True
    config_class = TD7Config
    embedding_loss: Loss
    target_every: int
    value_range: Tensor
    observed_range: Tensor

    def build_networks(self) -> None:
        if not self.config.hidden:
            raise ValueError("hidden=(): TD7 needs a hidden layer, whose width is also that of the embeddings")
        self.embedder = Embedder(self.create_encoder(), self.config.hidden, self.actions.size)
        self.frozen_embedder: Any = self.create_target(self.embedder)
        super().build_networks()
        self.embedder_optimizer = self.create_optimizer(self.embedder)
        for name in ("value_range", "observed_range"):
            self.register_buffer(name, torch.zeros(2))
        self.candidate_actor = self.create_target(self.actor)
        self.checkpoint_actor = self.create_target(self.candidate_actor.network)
        self.has_candidate = self.has_checkpoint = False

    def create_actor(self) -> nn.Module:
        encoder = self.create_encoder()
        return EmbeddingActor(self.frozen_embedder.network, encoder, self.config.hidden, self.actions.size)

    def create_critic(self) -> nn.Module:
        config, embedder = self.config, self.frozen_embedder.network
        return EmbeddingCritics(
            embedder, self.create_encoder(), config.hidden, self.actions.size, config.critics, config.layer_norm
        )

    def get_acting_network(self, is_exploring: bool) -> nn.Module:
        if is_exploring:
            return self.candidate_actor if self.has_candidate else self.actor
        return self.checkpoint_actor if self.has_checkpoint else self.actor

    def freeze_candidate(self) -> None:
        """Explore with a copy of the present actor, so that whole episodes assess one policy."""
        self.candidate_actor.update_weights(1.0)
        self.has_candidate = True

    def accept_candidate(self) -> None:
        """Make the candidate the greedy policy."""
        self.checkpoint_actor.update_weights(1.0)
        self.has_checkpoint = True

    def train_critic(self, batch: Batch) -> Metrics:
        metrics = self.apply_gradients(self.embedding_loss(self, batch), self.embedder_optimizer, "embedding_loss")
        metrics |= super().train_critic(batch)
        if "target" not in metrics:
            raise ValueError("TD7's loss must return (loss, {'target': y}), since value_range is computed from y")
        low, high = self.observed_range.unbind()
        low.copy_(torch.minimum(low, metrics["target"].detach().amin()))
        high.copy_(torch.maximum(high, metrics["target"].detach().amax()))
        return metrics

    def warm_up_critic(self, batch: Batch) -> Metrics:
        return self.train_critic(batch)

    def train_step(self, batch: Batch) -> Metrics:
        return self.train_critic(batch) | self.train_actor(batch)

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        if self.updates % self.target_every == 0:
            self.update_targets(tau := self.config.tau)
            self.frozen_embedder.update_weights(tau)
            self.value_range.copy_(self.observed_range)
        return metrics
