"""Random models without ties, and a naive reference implementation of the search."""

import math

import numpy as np

import workbench as wb


class Tables:
    """A model whose states are integers and whose outputs are table lookups."""

    def __init__(self, seed, batch=4, actions=5, discount=0.9, deep_masks=False, endings=0.0, size=997):
        rng = np.random.default_rng(seed)
        self.next = rng.integers(size, size=(size, actions))
        self.reward, self.logits = rng.standard_normal((2, size, actions)).astype(np.float32)
        self.value = rng.standard_normal(size).astype(np.float32)
        self.discount = (discount * (rng.random(size) >= endings)).astype(np.float32)
        self.legal = rng.random((size, actions)) < 0.6
        self.legal[np.arange(size), rng.integers(actions, size=size)] = True
        self.start, self.deep_masks = rng.integers(size, size=batch), deep_masks

    @property
    def root(self):
        return wb.Root(self.start, self.logits[self.start], self.value[self.start], self.legal[self.start])

    def step(self, state, action):
        next_state = self.next[state, action]
        legal = self.legal[next_state] if self.deep_masks else None
        return wb.Step(
            next_state,
            self.reward[state, action],
            self.discount[next_state],
            self.logits[next_state],
            self.value[next_state],
            legal,
        )


class ChanceTables(Tables):
    """A model in which a fraction `chance_rate` of the states are chance nodes, with `outcomes` outcomes."""

    def __init__(self, seed, batch=4, actions=3, outcomes=5, chance_rate=0.5, **options):
        super().__init__(seed, batch, max(actions, outcomes), **options)
        self.actions, self.outcomes = actions, outcomes
        self.chance = np.random.default_rng(seed + 1).random(len(self.value)) < chance_rate
        self.chance[self.start] = False
        self.legal[:, 0] = True
        self.legal[self.chance, outcomes:] = self.legal[~self.chance, actions:] = False
        self.deep_masks = True

    @property
    def root(self):
        state, logits, value, legal = super().root[:4]
        return wb.Root(state, logits[:, : self.actions], value, legal[:, : self.actions], outcome_count=self.outcomes)

    def step(self, state, action):
        return super().step(state, action)._replace(chance=self.chance[self.next[state, action]])


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class Node:
    def __init__(self, state, reward, discount, logits, value, legal, chance=None):
        self.state, self.reward, self.discount, self.estimate = state, float(reward), float(discount), float(value)
        self.logits = np.where(True if legal is None else legal, logits.astype(float), -np.inf)
        self.returns, self.children, self.chance = [], {}, chance

    @property
    def n(self):
        return np.array([len(self.children[a].returns) if a in self.children else 0 for a in range(len(self.logits))])

    @property
    def q(self):
        children = [self.children.get(action) for action in range(len(self.logits))]
        return np.array([child.reward + child.discount * np.mean(child.returns) if child else 0 for child in children])

    def score_puct(self, rule):
        n, total, known_values = self.n, len(self.returns), [np.mean(self.returns), *self.q[self.n > 0]]
        scaled = np.where(n > 0, (self.q - min(known_values)) / max(max(known_values) - min(known_values), 1e-8), 0)
        bonus = (
            softmax(self.logits) * math.sqrt(total) / (1 + n) * (rule.c1 + math.log((total + rule.c2 + 1) / rule.c2))
        )
        return scaled + bonus

    def compute_sigma(self):
        n, prior = self.n, softmax(self.logits) * (self.n > 0)
        mixed = (self.estimate + n.sum() * (prior @ self.q) / max(prior.sum(), 1e-300)) / (1 + n.sum())
        q = np.where(n > 0, self.q, mixed)
        return 0.1 * (50 + n.max()) * (q - q.min()) / max(np.ptp(q), 1e-8)


def get_halving_schedule(considered, simulations):
    schedule, k, visits = [], considered, 0
    while len(schedule) < simulations and considered > 1:
        for _ in range(max(1, simulations // (k * math.ceil(math.log2(considered))))):
            schedule, visits = schedule + [visits] * k, visits + 1
        k = max(2, k // 2)
    return schedule or list(range(simulations))


def naive_search(model, row, simulations, rule, gumbel, root=None):
    """The root after a search, its policy and its best action. A given `root` is a subtree to continue from."""
    state, logits, value, legal = (field[row] for field in model.root[:4])
    if root is None:
        root = Node(state, 0, 1, logits, value, legal)
        root.returns.append(root.estimate)
    is_puct, kept_visits = isinstance(rule, wb.PUCT), root.n

    def create_child(node, action):
        child = Node(*model.step(node.state, action))
        child.logits = child.logits[: model.outcomes if child.chance else len(legal)]
        return child

    def score_root(visits):
        return np.where(root.n - kept_visits == visits, gumbel + root.logits + root.compute_sigma(), -np.inf)

    def visit(node, simulation):
        if node.returns and node.discount:
            if node.chance:
                scores = softmax(node.logits) / (1 + node.n)
            elif is_puct:
                scores = node.score_puct(rule)
            elif node is root:
                scores = score_root(get_halving_schedule(min(rule.considered, legal.sum()), simulations)[simulation])
            else:
                scores = softmax(node.logits + node.compute_sigma()) - node.n / (1 + node.n.sum())
            action = np.where(node.logits > -np.inf, scores, -np.inf).argmax()
            if action not in node.children:
                node.children[action] = create_child(node, action)
            child = node.children[action]
            node.returns.append(child.reward + child.discount * visit(child, simulation))
        else:
            node.returns.append(node.estimate)
        return node.returns[-1]

    for simulation in range(simulations):
        visit(root, simulation)
    if is_puct:
        return root, root.n / root.n.sum(), np.where(root.n == root.n.max(), root.q, -np.inf).argmax()
    return root, softmax(root.logits + root.compute_sigma()), score_root((root.n - kept_visits).max()).argmax()
