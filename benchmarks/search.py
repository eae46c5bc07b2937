"""One search from B roots, compared with mctx and LightZero's C++ trees, with the same network in each.

The network maps a latent of 64 and an action through 128 ReLUs to the next latent, a policy, and a value and a
reward over bins. Every library adds root noise, decodes the bins and returns visit counts. The sampled cases add
an LSTM of 64 for the value prefix, and sample 20 actions of 2 dimensions at each node. torch runs on one thread
and in inference mode, for LightZero too. mctx compiles the network into its search, and so does "workbench", with
`wb.compile_step`; "eager" calls the same torch function as it is. In the stochastic cases, the network also maps an
afterstate and one of 6 outcomes to the next latent, and each action is followed by a chance node.
"""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import race

LATENT, HIDDEN, GAMMA, SAMPLES, DIMENSIONS, HORIZON = 64, 128, 0.997, 20, 2, 5
INFERENCE = ExitStack()


def create_weights(batch, actions, bins, inputs=None):
    rng = np.random.default_rng(0)

    def sample_matrix(rows, columns):
        return (rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)

    return {
        "first": sample_matrix(LATENT, HIDDEN),
        "embedding": sample_matrix(inputs or actions, HIDDEN) * np.float32(np.sqrt(inputs or actions) / 2),
        "second": sample_matrix(HIDDEN, LATENT + actions + 2 * bins),
        "latent": rng.standard_normal((batch, LATENT)).astype(np.float32),
        "logits": rng.standard_normal((batch, actions)).astype(np.float32),
    }


def create_torch_network(actions, bins, arrays, continuous=False):
    import torch

    torch.set_num_threads(1)
    INFERENCE.enter_context(torch.inference_mode())
    first, embedding, second = (torch.from_numpy(arrays[name]) for name in ("first", "embedding", "second"))
    sizes = [LATENT, actions, bins, bins]

    def network(latent, action):
        start = action @ embedding if continuous else embedding.index_select(0, action)
        latent, *heads = start.addmm_(latent, first).relu_().mm(second).split_with_sizes(sizes, 1)
        return latent.tanh(), *heads

    return network


def create_numpy_network(actions, bins, arrays):
    first, embedding, second = (arrays[name] for name in ("first", "embedding", "second"))

    def network(latent, action):
        out = np.maximum(latent.dot(first) + embedding.take(action, 0), 0).dot(second)
        return np.tanh(out[:, :LATENT]), out[:, LATENT : -2 * bins], out[:, -2 * bins : -bins], out[:, -bins:]

    return network


def create_sampled_network(batch, bins):
    import torch

    arrays = create_weights(batch, 2 * DIMENSIONS, bins, DIMENSIONS)
    base_network = create_torch_network(2 * DIMENSIONS, bins, arrays, continuous=True)
    torch.manual_seed(0)
    cell, head = torch.nn.LSTMCell(bins, LATENT), torch.nn.Linear(LATENT, bins)

    def network(latent, memory, action):
        latent, policy, value, features = base_network(latent, action)
        memory = cell(features, memory)
        return latent, memory, policy[:, :DIMENSIONS], policy[:, DIMENSIONS:].sigmoid(), value, head(memory[0])

    return network, arrays["latent"]


def prepare_workbench(batch, actions, simulations, bins, library="torch", gumbel=False, compiled=True):
    import torch

    import workbench as wb

    arrays = create_weights(batch, actions, bins)
    network = (create_torch_network if library == "torch" else create_numpy_network)(actions, bins, arrays)
    latent = torch.from_numpy(arrays["latent"]) if library == "torch" else arrays["latent"]
    root, support = wb.Root(latent, arrays["logits"], np.zeros(batch)), wb.Support(bins // 2)
    rule = wb.Gumbel() if gumbel else wb.PUCT(noise_fraction=0.25)

    def step(latent, action):
        latent, logits, value, reward = network(latent, action)
        return wb.Step(latent, reward, GAMMA, logits, value)

    model = wb.compile_step(step) if compiled and library == "torch" else step
    return lambda: wb.mcts(root, model, simulations, rule, support).visits, 1000


def prepare_workbench_stochastic(batch, actions, simulations, bins):
    import torch

    import workbench as wb

    arrays = create_weights(batch, actions, bins, inputs=2 * actions)
    network, support = create_torch_network(actions, bins, arrays), wb.Support(bins // 2)
    state = torch.from_numpy(arrays["latent"]), torch.zeros(batch, dtype=torch.int64)
    root = wb.Root(state, arrays["logits"], np.zeros(batch), outcome_count=actions)

    @wb.compile_step
    def step(state, action):
        latent, offset = state  # of a chance node's outcomes in the embedding
        latent, logits, value, reward = network(latent, action + offset)
        was_chance = offset.float() / actions
        reward, discount = reward * was_chance[:, None], 1 - (1 - GAMMA) * was_chance  # uniform logits decode to 0
        return wb.Step((latent, actions - offset), reward, discount, logits, value, chance=1 - was_chance)

    return lambda: wb.mcts(root, step, simulations, wb.PUCT(noise_fraction=0.25), support).visits, 1000


def prepare_network_only(batch, actions, simulations, bins):
    import torch

    arrays = create_weights(batch, actions, bins)
    network, latent = create_torch_network(actions, bins, arrays), torch.from_numpy(arrays["latent"])
    action = torch.zeros(batch, dtype=torch.int64)
    return lambda: [network(latent, action) and None for _ in range(simulations)], 1000


def prepare_workbench_sampled(batch, simulations, bins):
    import torch

    import workbench as wb

    (network, latent), support = create_sampled_network(batch, bins), wb.Support(bins // 2)
    state = torch.from_numpy(latent), (torch.zeros(batch, LATENT), torch.zeros(batch, LATENT))
    root = wb.Root(state, wb.Gaussian(np.zeros((batch, DIMENSIONS)), np.ones((batch, DIMENSIONS))), np.zeros(batch))

    def step(state, action):
        latent, memory, mean, std, value, prefix = network(*state, action)
        return wb.Step((latent, memory), prefix, GAMMA, wb.Gaussian(mean, std), value)

    def work():
        model = wb.sampled_actions(*wb.value_prefix(root, step, HORIZON, support), SAMPLES)
        return wb.mcts(*model, simulations, wb.PUCT(noise_fraction=0.25), support).visits

    return work, 1000


def prepare_mctx(batch, actions, simulations, bins, gumbel=False, stochastic=False):
    import jax
    import jax.numpy as jnp
    import mctx

    arrays = jax.tree.map(jnp.asarray, create_weights(batch, actions, bins, inputs=(1 + stochastic) * actions))

    def decode(logits):
        y = jax.nn.softmax(logits) @ (jnp.arange(bins) - bins // 2).astype(jnp.float32)
        return jnp.sign(y) * (((jnp.sqrt(1 + 0.004 * (jnp.abs(y) + 1.001)) - 1) / 0.002) ** 2 - 1)

    def step(net, key, action, latent):
        out = jax.nn.relu(latent @ net["first"] + net["embedding"][action]) @ net["second"]
        value, reward = decode(out[:, -2 * bins : -bins]), decode(out[:, -bins:])
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=jnp.full(batch, GAMMA), prior_logits=out[:, LATENT : -2 * bins], value=value
        )
        return output, jnp.tanh(out[:, :LATENT])

    def decide(net, key, action, latent):
        output, latent = step(net, key, action, latent)
        return mctx.DecisionRecurrentFnOutput(chance_logits=output.prior_logits, afterstate_value=output.value), latent

    def resolve(net, key, outcome, latent):
        output, latent = step(net, key, outcome + actions, latent)
        fields = {name: getattr(output, name) for name in ("value", "reward", "discount")}
        return mctx.ChanceRecurrentFnOutput(action_logits=output.prior_logits, **fields), latent

    @jax.jit
    def search(net, key):
        root = mctx.RootFnOutput(prior_logits=net["logits"], value=jnp.zeros(batch), embedding=net["latent"])
        if stochastic:
            output = mctx.stochastic_muzero_policy(net, key, root, decide, resolve, simulations)
        else:
            output = (mctx.gumbel_muzero_policy if gumbel else mctx.muzero_policy)(net, key, root, step, simulations)
        return output.search_tree.summary().visit_counts

    key = jax.random.key(0)
    return lambda: np.asarray(search(arrays, key)), 1000


def create_lightzero_config(simulations, bins):
    from easydict import EasyDict

    model = {"support_scale": bins // 2, "categorical_distribution": True, "continuous_action_space": True}
    shared = {"device": "cpu", "env_type": "not_board_games", "discount_factor": GAMMA, "lstm_horizon_len": HORIZON}
    return EasyDict(num_simulations=simulations, model=model, **shared)


def prepare_lightzero(batch, actions, simulations, bins):
    from lzero.mcts import MuZeroMCTSCtree

    arrays, rng = create_weights(batch, actions, bins), np.random.default_rng(0)
    network, tree = (
        create_torch_network(actions, bins, arrays),
        MuZeroMCTSCtree(create_lightzero_config(simulations, bins)),
    )

    def infer(latent, action):
        latent, logits, value, reward = network(latent, action)
        return SimpleNamespace(latent_state=latent, policy_logits=logits, value=value, reward=reward)

    def work():
        roots, players = tree.roots(batch, [list(range(actions))] * batch), [-1] * batch
        noise = rng.dirichlet([0.3] * actions, batch).tolist()
        roots.prepare(0.25, noise, [0.0] * batch, arrays["logits"].tolist(), players)
        tree.search(roots, SimpleNamespace(eval=int, recurrent_inference=infer), arrays["latent"], players)
        return roots.get_distributions()

    return work, 1000


def prepare_lightzero_sampled(batch, simulations, bins):
    import torch
    from lzero.mcts import SampledEfficientZeroMCTSCtree

    (network, latent), rng = create_sampled_network(batch, bins), np.random.default_rng(0)
    tree = SampledEfficientZeroMCTSCtree(create_lightzero_config(simulations, bins))
    memory = [np.zeros((1, batch, LATENT), np.float32)] * 2

    def infer(latent, memory, action):
        latent, memory, mean, std, value, prefix = network(latent, (memory[0][0], memory[1][0]), action.float())
        return SimpleNamespace(
            latent_state=latent,
            reward_hidden_state=(memory[0][None], memory[1][None]),
            policy_logits=torch.cat((mean, std), 1),
            value=value,
            value_prefix=prefix,
        )

    def work():
        roots, players = tree.roots(batch, [[-1] * SAMPLES] * batch, DIMENSIONS, SAMPLES, True), [-1] * batch
        policy = [[0.0] * DIMENSIONS + [1.0] * DIMENSIONS] * batch
        roots.prepare(0.25, rng.dirichlet([0.3] * SAMPLES, batch).tolist(), [0.0] * batch, policy, players)
        tree.search(roots, SimpleNamespace(eval=int, recurrent_inference=infer), latent, memory, players)
        return roots.get_distributions()

    return work, 1000


def create_case(batch, actions=6, simulations=50, bins=21):
    libraries = {
        "workbench": prepare_workbench,
        "eager": partial(prepare_workbench, compiled=False),
        "numpy model": partial(prepare_workbench, library="numpy"),
        "network alone": prepare_network_only,
        "mctx": prepare_mctx,
        "lightzero": prepare_lightzero,
    }
    return {name: partial(prepare, batch, actions, simulations, bins) for name, prepare in libraries.items()}


CASES = {
    **{f"batch {batch}": create_case(batch) for batch in (1, 16, 256)},
    "362 actions": create_case(16, actions=362),
    "800 simulations": create_case(16, simulations=800),
    "601 bins": create_case(16, bins=601),
    "Gumbel": {name: partial(create_case(16)[name], gumbel=True) for name in ("workbench", "eager", "mctx")},
    **{
        f"stochastic, batch {batch}": {
            "workbench": partial(prepare_workbench_stochastic, batch, 6, 50, 21),
            "mctx": partial(prepare_mctx, batch, 6, 50, 21, stochastic=True),
        }
        for batch in (16, 256)
    },
    **{
        f"sampled, batch {batch}": {
            "workbench": partial(prepare_workbench_sampled, batch, 50, 21),
            "lightzero": partial(prepare_lightzero_sampled, batch, 50, 21),
        }
        for batch in (1, 16, 256)
    },
}

if __name__ == "__main__":
    targets = {"batch 1": "1.5x", "batch 16": "2.5x", "batch 256": "2.5x", "Gumbel": "2x"}
    targets |= {f"stochastic, batch {batch}": "2x" for batch in (16, 256)}
    race.main(__file__, CASES, targets, "Milliseconds for a search", rounds=5, seconds=0.25)
