"""Compares visit counts, policies and actions with mctx's, on random models without ties, with root masks.

The stochastic cases alternate between decision nodes and chance nodes, as mctx's `stochastic_muzero_policy` requires.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOTS = 64
CASES = list(itertools.product(("puct", "gumbel", "stochastic"), (0.9, -1.0), ((5, 32), (20, 100))))
FIELDS = ("next", "reward", "logits", "value", "discount", "legal", "start")


def run_mctx(directory):
    import jax.numpy as jnp
    import jax.random
    import mctx

    for index, (rule, _, (_, simulations)) in enumerate(CASES):
        model = {name: jnp.asarray(array) for name, array in np.load(directory / f"{index}.npz").items()}

        def step(model, key, action, state):
            next_state = model["next"][state, action]
            fields = {"prior_logits": model["logits"][next_state], "value": model["value"][next_state]}
            output = mctx.RecurrentFnOutput(
                reward=model["reward"][state, action], discount=model["discount"][next_state], **fields
            )
            return output, next_state

        start = model["start"]
        root = mctx.RootFnOutput(prior_logits=model["logits"][start], value=model["value"][start], embedding=start)
        arguments = model, jax.random.key(index), root, step, simulations, ~model["legal"][start]
        if rule == "stochastic":

            def decide(model, key, action, state):
                afterstate = model["next"][state, action]
                return (
                    mctx.DecisionRecurrentFnOutput(
                        chance_logits=model["logits"][afterstate], afterstate_value=model["value"][afterstate]
                    ),
                    afterstate,
                )

            def resolve(model, key, outcome, afterstate):
                output, state = step(model, key, outcome, afterstate)
                fields = {name: getattr(output, name) for name in ("value", "reward", "discount")}
                return mctx.ChanceRecurrentFnOutput(action_logits=output.prior_logits, **fields), state

            out = mctx.stochastic_muzero_policy(*arguments[:3], decide, resolve, *arguments[4:], dirichlet_fraction=0.0)
        elif rule == "puct":
            out = mctx.muzero_policy(*arguments, dirichlet_fraction=0.0)
        else:
            out = mctx.gumbel_muzero_policy(*arguments)
        output = {"visits": out.search_tree.summary().visit_counts, "policy": out.action_weights, "action": out.action}
        noise = 0 if rule != "gumbel" else out.search_tree.extra_data.root_gumbel
        np.savez(directory / f"{index}-mctx.npz", noise=noise, **output)


def alternate_with_chance(model):
    """The root and step of `model`, with a chance node after each action."""

    def step(state, action):
        output, was_chance = model.step(state[0], action), state[1]
        reward, discount = output.reward * was_chance, np.where(was_chance, output.discount, 1)
        return output._replace(state=(output.state, ~was_chance), reward=reward, discount=discount, chance=~was_chance)

    return model.root._replace(state=(model.start, np.zeros(ROOTS, bool)), outcome_count=model.next.shape[1]), step


def compare_with_mctx(peers):
    import workbench as wb
    from tests.search.models import Tables

    models = [Tables(index, ROOTS, actions, discount) for index, (_, discount, (actions, _)) in enumerate(CASES)]
    with tempfile.TemporaryDirectory() as directory:
        for index, model in enumerate(models):
            np.savez(f"{directory}/{index}.npz", **{name: getattr(model, name) for name in FIELDS})
        subprocess.run([peers / "sb3/bin/python", __file__, "--serve", directory], check=True)
        mctx_results = [dict(np.load(f"{directory}/{index}-mctx.npz")) for index in range(len(CASES))]
    all_match = True
    for (name, discount, (actions, simulations)), model, expected in zip(CASES, models, mctx_results, strict=True):
        rule_with_mctx_noise = type("Gumbel", (wb.Gumbel,), {"sample_noise": lambda *_, noise=expected["noise"]: noise})
        root, step = alternate_with_chance(model) if name == "stochastic" else (model.root, model.step)
        actual = wb.mcts(root, step, simulations, rule_with_mctx_noise() if name == "gumbel" else wb.PUCT())
        matches = (actual.visits == expected["visits"]).all(1)
        matches &= name != "gumbel" or actual.action == expected["action"]  # mctx samples PUCT's action
        max_error = abs(actual.policy - expected["policy"]).max()
        print(f"{name}, discount {discount}, {actions} actions, {simulations} simulations: ", end="")
        print(f"{matches.sum()} of {ROOTS} roots equal, policies within {max_error:.0e}")
        all_match &= matches.all()
    return all_match


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/workbench-peers", help="from `make peers`")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        run_mctx(arguments.serve)
    else:
        sys.exit(not compare_with_mctx(arguments.peers))
