"""Chance nodes, kept subtrees and OpenSpiel. "2048" and "openspiel" train for minutes, and run only when named."""

import argparse
import time

import numpy as np

import workbench as wb
from tests.boards import Pig, Reroll, solve_game


def train_for(run, minutes):
    deadline = time.perf_counter() + 60 * minutes
    while time.perf_counter() < deadline:
        run.train(2000, progress=False)
    return run


def measure_convergence(arguments):
    boards, q = solve_game(Pig(6))
    for simulations in (100, 1000, 10_000):
        result = wb.mcts(*wb.game_model(Pig(6), boards), simulations)
        errors, regrets = abs(result.value - np.nanmax(q, 1)), np.nanmax(q, 1) - q[range(len(q)), result.action]
        print(f"Pig to 6, {simulations:,} simulations: value error {errors.mean():.3f}, regret {regrets.mean():.4f}")


def measure_dice_learning(arguments):
    """The exact value of each greedy policy, as a share of the optimum."""
    game = Reroll(5)

    def compute_value(choose_moves):
        boards, q = solve_game(game, choose_moves=choose_moves)
        values = q.max(1) if choose_moves is None else q[range(len(q)), choose_moves(boards)]
        return values[boards[:, 1] == game.rolls - 1].mean()

    for algorithm in ("stochastic-muzero", "muzero"):
        run = wb.experiment(algorithm, game, gamma=1, opening_moves=0, seed=arguments.seed)
        run.train(15_000, progress=False)
        print(f"{algorithm}, 5 rolls: {compute_value(run.agent.greedy) / compute_value(None):.1%} of the optimum")


def play_with_subtrees(agent, kept_simulations, new_simulations, game_count, seed):
    """The mean score of a player who keeps its subtrees, against one who does not."""
    rules, rng, scores = agent.rules, np.random.default_rng(seed), []
    openings = rules.sample_openings(np.full(game_count // 2, 4), rng).boards
    for keeps_tree in (True, False):
        boards, tree, returns, is_active = openings, None, np.zeros(len(openings)), np.ones(len(openings), bool)
        while is_active.any():
            if keeps_tree:
                tree = result = agent.search(boards, simulations=kept_simulations, tree=tree)
            else:
                result = agent.search(boards, simulations=new_simulations)
            tree = tree and tree.get_subtree(result.action)
            boards, reward, over, _ = rules.play(boards, result.action, rng)
            returns += is_active * (reward if keeps_tree else -reward)
            boards[over], is_active, keeps_tree = openings[over], is_active & ~over, not keeps_tree
        scores.append((returns + 1) / 2)
    return np.mean(scores), 1.96 * np.mean(scores, 0).std() / np.sqrt(len(openings))


def measure_reuse(arguments):
    run = wb.experiment("alphazero", "connect-four", simulations=16, seed=arguments.seed)
    run.train(40_000, progress=False)
    for rule in ("puct", "gumbel"):
        run.agent.rule = rule
        score, margin = play_with_subtrees(run.agent, 64, 96, 300, arguments.seed)
        print(f"Connect Four, {rule}: 64 simulations on a kept subtree score {score:.1%} ± {margin:.1%} against 96")


def measure_2048(arguments):
    run = train_for(wb.experiment("alphazero", "2048", seed=arguments.seed), arguments.minutes or 30)
    print(f"2048: a mean score of {run.evaluate(10, max_steps=50_000).mean:,.0f} after {run.steps:,} steps")


def measure_openspiel(arguments):
    import pyspiel

    game, evaluator = wb.OpenSpielGame(arguments.game), pyspiel.RandomRolloutEvaluator(1, 0)
    bot = pyspiel.MCTSBot(pyspiel.load_game(arguments.game), evaluator, 2.0, 1000, 1000, True, 0, False)
    run = train_for(wb.experiment("alphazero", game, seed=arguments.seed), arguments.minutes or 10)
    run.set(simulations=200)
    players = {"agent": run, "bot": lambda board: bot.step(game.get_state(board).clone())}
    score = wb.run_tournament(game, players, arguments.games).get_scores().loc["agent", "bot"]
    print(f"{game}: {score:.0%} against 1,000 rollouts, with 200 simulations after {run.steps:,} steps")


CASES = {"convergence": measure_convergence, "dice": measure_dice_learning, "reuse": measure_reuse}
LONG_CASES = {"2048": measure_2048, "openspiel": measure_openspiel}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES, *LONG_CASES])
    parser.add_argument("--minutes", type=float, help="of training, for the long cases")
    parser.add_argument("--game", default="breakthrough(rows=6,columns=6)", help="for openspiel")
    parser.add_argument("--games", type=int, default=100, help="for openspiel")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        (CASES | LONG_CASES)[name](arguments)
