"""PPO-MCTS (Liu et al. 2023, arXiv 2309.15028).

Statistics start afresh for each token, as in the paper; only the models' answers carry over.
Departures from the authors' program: the KL term is in log-probabilities, gamma applies with or
without it, and nothing grows below a terminal node.
"""

from math import inf, log, sqrt
from typing import Any

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.methods.base import Asks, Method, Need
from valuetree.decode.next_tokens import NO_OPTIONS, Options, OptionsQuery
from valuetree.decode.requests import Guide, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import NonNegative, Positive, Width


class State:
    """One token's statistics of a node, and of the action that leads to it."""

    __slots__ = (
        *("node", "prior", "reward", "value", "mean", "q", "visits", "total"),
        *("options", "children"),
    )

    def __init__(self, node: Node, value: float, prior: float = 1.0, reward: float = 0.0) -> None:
        self.node = node
        self.prior = prior
        self.reward = reward
        self.value = self.mean = self.q = value  # V, Vbar and Q.
        self.visits = 1
        self.total = 0.0  # The sum of N' Q over its children.
        self.options: Options | None = None
        self.children: list[State] = []  # The visited ones: always the first of its options.

    def copy(self) -> "State":
        """The same statistics, for prefetch to play on."""
        twin = State(self.node, self.value, self.prior, self.reward)
        twin.mean = self.mean
        twin.q = self.q
        twin.visits = self.visits
        twin.total = self.total
        twin.options = self.options
        twin.children = [child.copy() for child in self.children]
        return twin


class Mcts(Method):
    """Grows a search tree for each token, and draws the token by how often it was visited."""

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
    """Whether the critic or the reward scores the texts."""
    kl_term: bool = False
    """Charge each token PPO's KL penalty, which runs the reference model too."""
    terminal_reward: bool = False
    """Value finished texts by the true reward."""

    @override
    def needs(self) -> set[Need]:
        needs: set[Need] = {self.guide}
        if self.guide == "reward" or self.terminal_reward:
            needs |= {"reward", "scale"}
        if self.kl_term:
            needs.add("reference")
        return needs

    @override
    def asks(self) -> Asks:
        return Asks(OptionsQuery(self.branching, self.prior_temperature))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            root = yield from self.grow(node, search)
            if search.recording:
                search.trees.append(as_data(root))
            node = self.emit(root, search).node
            del root  # The siblings' subtrees go with it.
            search.decide(node)
        return node

    def grow(self, node: Node, search: Search) -> Steps[State]:
        """One token's whole search."""
        value = yield from self.evaluate(node, search)
        root = State(node, value)
        search.remaining = lambda other: self.simulate(root.copy(), other)
        yield from self.simulate(root, search)
        search.remaining = None
        return root

    def simulate(self, root: State, search: Search) -> Steps[None]:
        """Select, expand, evaluate and back up, until the root has had all its simulations."""
        while root.visits <= self.simulations:
            state = root
            path = []
            while True:
                # Expanded only when a simulation passes through: most leaves never are.
                options = state.options or (yield from self.expand(state, search))
                if not options.tokens:
                    state.visits += 1  # A terminal node, reached again.
                    break
                path.append(state)
                index = self.select(state, options.probabilities)
                if index == len(state.children):
                    leaf = state.node.child(options.tokens[index])
                    value = yield from self.evaluate(leaf, search)
                    reward = -search.kl_coef * options.log_ratios[index] if self.kl_term else 0.0
                    state = State(leaf, value, options.probabilities[index], reward)
                    path[-1].children.append(state)
                    break
                state = state.children[index]
            self.backup(path, state, search.gamma)

    def select(self, state: State, priors: list[float]) -> int:
        """The child with the highest Q + c_puct p sqrt(N) / (1 + N').

        Unvisited children share one Q, so only the likeliest of them can win.
        """
        exploration = self.c_puct * sqrt(state.visits)
        best = 0
        best_score = -inf
        for index, child in enumerate(state.children):
            score = child.q + exploration * child.prior / (1 + child.visits)
            if score > best_score:
                best = index
                best_score = score
        unvisited = len(state.children)
        if unvisited < len(priors) and state.value + exploration * priors[unvisited] > best_score:
            return unvisited
        return best

    def expand(self, state: State, search: Search) -> Steps[Options]:
        """A node's children are the policy's likeliest tokens. A terminal node has none."""
        if state.node.done:
            return NO_OPTIONS
        state.options = yield from search.options(
            state.node, self.branching, self.prior_temperature
        )
        return state.options

    def evaluate(self, node: Node, search: Search) -> Steps[float]:
        """A new node's value, V."""
        return search.value(node, "reward" if node.done and self.terminal_reward else self.guide)

    def backup(self, path: list[State], child: State, gamma: float) -> None:
        """Update Q, the mean value and the visits, from a leaf up to the root."""
        own = self.count_own_value
        for state in reversed(path):
            state.total -= (child.visits - 1) * child.q
            child.q = child.reward + gamma * child.mean
            state.total += child.visits * child.q
            # Its children's visits now sum to its own count.
            state.mean = (own * state.value + state.total) / (own + state.visits)
            state.visits += 1
            child = state

    def emit(self, root: State, search: Search) -> State:
        """Draw a child in proportion to visits^(1/t). At t = 0, ties go to the lowest id."""
        assert root.options is not None, "every search expands its root"
        prefix = root.node.prefix
        temperature = self.visit_temperature
        if self.anneal:
            temperature *= 1 - prefix.depth / prefix.task.max_new_tokens
        if temperature == 0:
            most = max(root.children, key=lambda child: (child.visits, -child.node.prefix.token))
            logits = [0.0 if child is most else -inf for child in root.children]
        else:
            logits = [log(child.visits) / temperature for child in root.children]
        return root.children[search.choose(root.options, logits)]


def as_data(state: State, root: bool = True) -> dict[str, Any]:
    """A search as plain data. The root lists its unvisited children too."""
    children = [as_data(child, root=False) for child in state.children]
    if root and state.options:
        options = list(zip(state.options.tokens, state.options.probabilities, strict=True))
        for token, prior in options[len(children) :]:
            children.append({"token": token, "prior": prior, "visits": 0, "q": state.value})
    own = {"token": state.node.prefix.token, "prior": state.prior, "visits": state.visits}
    return {**own, "q": state.mean if root else state.q, "value": state.value, "children": children}
