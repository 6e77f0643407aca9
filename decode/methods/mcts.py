"""PPO-MCTS (Liu et al. 2023, arXiv 2309.15028).

Statistics start afresh for each token, as in the paper; only the models' answers carry over.
Departures from the authors' program: the KL term is in log-probabilities, gamma applies with or
without it, and nothing grows below a terminal node.
"""

from math import inf, log, sqrt
from random import Random
from typing import Any

from valuetree.decode.methods.base import Method, Need, softmax_choice
from valuetree.decode.prefix import Node
from valuetree.decode.queries import NO_OPTIONS, Guide, Options, Search, Steps
from valuetree.runtime.settings import NonNegative, Positive, Width


class State:
    """One token's statistics of a node, and of the action that leads to it."""

    __slots__ = ("children", "mean", "node", "options", "prior", "q", "reward", "value", "visits")

    def __init__(self, node: Node, value: float, prior: float = 1.0, reward: float = 0.0) -> None:
        self.node, self.prior, self.reward = node, prior, reward
        self.value = self.mean = self.q = value  # V, Vbar and Q.
        self.visits = 1
        self.options: Options | None = None
        self.children: list[State] = []  # The visited ones: always the first of the node's options.

    def copy(self) -> "State":
        twin = State(self.node, self.value, self.prior, self.reward)
        twin.mean, twin.q, twin.visits, twin.options = self.mean, self.q, self.visits, self.options
        twin.children = [child.copy() for child in self.children]
        return twin


class Mcts(Method):
    simulations: Width = 20
    """Simulations a token (S)."""
    branching: Width = 20
    """How many of the likeliest next tokens to consider."""
    c_puct: NonNegative = 8.0
    """Weight of exploration against value."""
    prior_temperature: Positive = 2.0
    """Divides the logits that give the priors."""
    visit_temperature: NonNegative = 2.0
    """Tokens are drawn in proportion to visits^(1/t); 0 takes the most visited."""
    anneal: bool = True
    """Lower the visit temperature linearly towards 0 along the completion."""
    count_own_value: bool = True
    """Count a node's own value as one visit in its mean."""
    guide: Guide = "critic"
    """What values a text."""
    kl_term: bool = False
    """Charge each token PPO's KL penalty, which runs the reference model too."""
    terminal_reward: bool = False
    """Value finished texts by the true reward."""

    def needs(self) -> set[Need]:
        needs: set[Need] = {self.guide}
        if self.guide == "reward" or self.terminal_reward:
            needs |= {"reward", "scale"}
        if self.kl_term:
            needs.add("reference")
        return needs

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            node = yield from self.step(node, search)
            search.decide(node)
        return node

    def step(self, node: Node, search: Search) -> Steps[Node]:
        root = yield from self.grow(node, search)
        if search.recording:
            search.trees.append(as_data(root))
        return self.emit(root, search.rng).node

    def grow(self, node: Node, search: Search) -> Steps[State]:
        root = State(node, (yield from self.evaluate(node, search)))
        search.remaining = lambda other: self.simulate(root.copy(), other)
        yield from self.simulate(root, search)
        search.remaining = None
        return root

    def simulate(self, root: State, search: Search) -> Steps[None]:
        """Select, expand, evaluate and back up, until the root has had all its simulations."""
        while root.visits <= self.simulations:
            state, path = root, []
            while True:
                # Expanded only now that a simulation passes through: most leaves never need the policy.
                options = state.options or (yield from self.expand(state, search))
                if not options.tokens:
                    state.visits += 1  # A terminal node, reached again.
                    break
                path.append(state)
                index = self.select(state, options.probabilities)
                if index == len(state.children):
                    leaf = state.node.child(options.tokens[index])
                    value = yield from self.evaluate(leaf, search)
                    state = State(
                        leaf, value, options.probabilities[index], -search.kl_coef * options.log_ratios[index]
                    )
                    path[-1].children.append(state)
                    break
                state = state.children[index]
            self.backup(path, state, search.gamma)

    def select(self, state: State, priors: list[float]) -> int:
        """argmax of Q + c_puct p sqrt(N) / (1 + N'). Unvisited children share one Q, so only the likeliest can win."""
        exploration = self.c_puct * sqrt(state.visits)
        best, best_score = 0, -inf
        for index, child in enumerate(state.children):
            score = child.q + exploration * child.prior / (1 + child.visits)
            if score > best_score:
                best, best_score = index, score
        unvisited = len(state.children)
        if unvisited < len(priors) and state.value + exploration * priors[unvisited] > best_score:
            return unvisited
        return best

    def expand(self, state: State, search: Search) -> Steps[Options]:
        if state.node.done:
            return NO_OPTIONS
        state.options = yield from search.options(state.node, self.branching, self.prior_temperature)
        return state.options

    def evaluate(self, node: Node, search: Search) -> Steps[float]:
        return search.value(node, "reward" if node.done and self.terminal_reward else self.guide)

    def backup(self, path: list[State], child: State, gamma: float) -> None:
        own = int(self.count_own_value)
        for state in reversed(path):
            child.q = child.reward + gamma * child.mean
            total = own * state.value
            for each in state.children:
                total += each.visits * each.q
            state.mean = total / (own + state.visits)  # Its children's visits now sum to its own count.
            state.visits += 1
            child = state

    def emit(self, root: State, rng: Random) -> State:
        prefix = root.node.prefix
        temperature = self.visit_temperature * (1 - prefix.depth / prefix.task.max_new_tokens if self.anneal else 1)
        if temperature == 0:
            return max(root.children, key=lambda child: (child.visits, -child.node.prefix.token))
        return root.children[softmax_choice([log(child.visits) / temperature for child in root.children], rng)]


def as_data(state: State, root: bool = True) -> dict[str, Any]:
    """A search as plain data. The root lists its unvisited children too."""
    children = [as_data(child, root=False) for child in state.children]
    if root and state.options:
        unvisited = list(zip(state.options.tokens, state.options.probabilities, strict=True))[len(children) :]
        children += [{"token": token, "prior": prior, "visits": 0, "q": state.value} for token, prior in unvisited]
    own = {"token": state.node.prefix.token, "prior": state.prior, "visits": state.visits}
    return {**own, "q": state.mean if root else state.q, "value": state.value, "children": children}
