"""AlphaZero (Silver et al. 2018): search with the game's own rules, and learn to predict what the search finds."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from torch import Tensor, nn

from workbench.agents.config import (
    LossSetting,
    Metrics,
    NetworkSetting,
)
from workbench.agents.planner import Planner, PlannerConfig, RuleSetting
from workbench.core.batch import Batch, tree_map
from workbench.core.checks import Count, Positive, Widths, validate_value
from workbench.core.support import as_array
from workbench.core.tunable import Discount, LearningRate, Tunable
from workbench.envs.games import Game, Rules, Transition
from workbench.nets.boards import BoardEncoder
from workbench.nets.latent import Prediction
from workbench.search import Root, Step
from workbench.search.model import StepFunction


def alphazero_loss(agent: AlphaZero, batch: Batch) -> tuple[Tensor, Metrics]:
    """(z - v)² - πᵀ log p (eq. 1), for `batch.value` z [B] and the search's `batch.policy` π [B, A]."""
    logits, value = agent.network(batch.obs)
    value_loss = (batch.value - value.view(-1)).square()
    policy_loss = -(batch.policy * logits.log_softmax(1)).sum(1)
    return (batch.weight * (value_loss + policy_loss)).mean(), {"value_loss": value_loss, "policy_loss": policy_loss}


def game_model(game: Game | Rules, boards: Any, evaluate: Any = None, gamma: float = 1.0) -> tuple[Root, StepFunction]:
    """What `mcts` needs to search from `boards` [B, ...] with a game's rules.

    Args:
        evaluate: boards to prior logits [B, A] and values [B], for the player to move. By default both are zero.
            It also gets the boards that await a chance event, of which only the values are used.
    """
    rules = Rules.of(game)
    game, boards = rules.game, rules.boards(boards)
    evaluate = evaluate or (lambda boards: (np.zeros((len(boards), rules.game.actions)), np.zeros(len(boards))))
    if game.outcomes and (is_chance := rules.get_chance_probabilities(boards).any(1)).any():
        raise ValueError(
            f"A search starts where a player is to move, but row {is_chance.argmax()} awaits a chance event"
        )

    def step(boards: np.ndarray, edges: np.ndarray) -> Step:
        result = rules.apply_edges(boards, edges)
        (logits, value), legal = evaluate(result.boards), rules.legal(result.boards)
        if not rules.game.outcomes:
            return Step(result.boards, result.reward, _compute_discounts(result, gamma), logits, value, legal)
        probabilities = rules.get_chance_probabilities(result.boards, result.over)
        is_chance, edge_logits = probabilities.any(1), np.full((len(legal), width), -np.inf, np.float32)
        np.copyto(edge_logits[:, : legal.shape[1]], as_array(logits), where=legal & ~is_chance[:, None])
        np.log(probabilities, out=edge_logits[:, : probabilities.shape[1]], where=probabilities > 0)
        discount = _compute_discounts(result, np.where(is_chance, 1, gamma))
        return Step(result.boards, result.reward, discount, edge_logits, value, chance=is_chance)

    width = max(game.actions, game.outcomes)
    logits, value = tree_map(lambda output: as_array(output).copy(), tuple(evaluate(boards)))
    return Root(boards, logits, value, rules.legal(boards), game, game.outcomes, game.max_return), step


def _compute_discounts(result: Transition, gamma: Any) -> np.ndarray:
    """[B]. A move is discounted once, on the edge that reaches the next move, so `gamma` is 1 into a chance node."""
    return np.float32(gamma) * result.sign * ~result.over


class AlphaZeroConfig(PlannerConfig):
    network: NetworkSetting = None
    """Boards, as floats, to prior logits [B, A] and values [B]."""
    loss: LossSetting = alphazero_loss
    hidden: Widths = (128, 128)
    lr: LearningRate = 2e-3
    gamma: Discount = 1.0
    simulations: Annotated[Count, Tunable(1, 200, log=True)] = 32
    rule: RuleSetting = "gumbel"
    max_grad_norm: Positive | None = 10.0
    solve: bool = False
    """Whether searches without exploration, as in `act` and `evaluate`, back up proven results."""
    value_scale: Positive = 1.0
    """The network predicts values divided by this."""


class AlphaZero(Planner):
    """For a `Game`, whose boards it observes as the player to move sees them. `AlphaZeroConfig` has its arguments."""

    capturable = True
    config_class = AlphaZeroConfig
    network: nn.Module

    def __init__(self, game: Game | Rules, **settings: Any) -> None:
        rules = Rules.of(validate_value("game", game, Game | Rules))
        super().__init__(*rules.game.spaces, game=rules, **settings)

    @classmethod
    def from_spaces(cls, *spaces: Any, game: Rules | None, **settings: Any) -> AlphaZero:
        if game is None:
            raise ValueError("alphazero needs the rules of a wb.Game, but it was given an env. muzero learns them.")
        return cls(game, **settings)

    def build_networks(self) -> None:
        game = self.rules.game
        if (network := self.config.network) is None:
            encoder = BoardEncoder(
                (game.feature_count,) if game.feature_count else game.spaces[0].shape, self.rules.levels
            )
            network = Prediction(encoder, self.config.hidden, game.actions, 1)
        self.register_network("network", network, [([3, game.actions], [3]), ([3, game.actions], [3, 1])])
        self.optimizer = self.create_optimizer(network)

    @property
    def can_solve(self) -> bool:
        return self.config.solve

    def model(self, obs: Any, mask: np.ndarray | None, seed: Any) -> tuple[Root, StepFunction]:
        root, step = game_model(self.rules, obs, self.wrap_for_search(self._evaluate_boards), self.discount)
        return root if mask is None else root._replace(legal=root.legal & mask), step

    def value(self, obs: Any) -> np.ndarray:
        return self.wrap_for_search(self._evaluate_boards)(obs)[1].flatten()

    def update(self, batch: Batch) -> Metrics:
        """Learn from sequences of one step, as a `SequenceLearner` samples them."""
        value, error = self.compute_value_targets(batch)
        fields = {"obs": batch.obs, "value": value, "policy": self.get_search_policy(batch)}
        rows = {name: field[:, 0] for name, field in fields.items()} | {"weight": self.get_sample_weights(batch)}
        if self.rules.game.outcomes:
            rows = tree_map(lambda *parts: np.concatenate(parts), rows, self._sample_chance_rows(rows))
        rows["value"] = rows["value"] / self.config.value_scale
        return self.run_train_step(self.select_train_step(), Batch.wrap(rows)) | error

    def _sample_chance_rows(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """As many training rows again, for the chance nodes below `rows`, which the buffer does not hold.

        They follow a random legal move. The target is r + d v(s') of one sampled outcome, and there is no policy.
        """
        rules, rng, row_count = self.rules, self.rng, len(rows["obs"])
        result = rules.apply_moves(rows["obs"], rules.sample_legal_moves(rows["obs"], rng))
        probabilities, events = rules.get_chance_probabilities(result.boards, result.over), []
        while (is_chance := probabilities.any(1)).any():
            boards = result.boards[is_chance]
            result = rules.sample_chance(boards, probabilities[is_chance], rng)
            probabilities = rules.get_chance_probabilities(result.boards, result.over)
            discount = _compute_discounts(result, np.where(probabilities.any(1), 1, self.discount))
            events.append((boards, result.reward, discount, result.boards))
        if not events:
            return rows | {"weight": np.zeros_like(rows["weight"])}
        columns = [np.concatenate(column) for column in zip(*events, strict=True)]
        indices = np.resize(rng.permutation(len(columns[0])), row_count)
        boards, reward, discount, next_boards = (column[indices] for column in columns)
        value, weight = reward + discount * self.value(next_boards), np.ones_like(rows["weight"])
        return {"obs": boards, "value": value, "policy": np.zeros_like(rows["policy"]), "weight": weight}

    def _evaluate_boards(self, boards: np.ndarray) -> Any:
        logits, value = self.network(self.inputs(boards, self.device))
        return logits, value * self.config.value_scale
