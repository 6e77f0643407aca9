"""PPO-MCTS (Liu et al. 2023, arXiv 2309.15028).

Statistics start afresh for each token, as in the paper; only the networks' answers carry over, on the
nodes. Departures from the authors' program: the KL term is in log-probabilities, gamma applies with or
without it, and nothing grows below a terminal node.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf, log, sqrt
from random import Random
from typing import TYPE_CHECKING, Any, Literal

from valuetree.core.settings import NonNegative, Positive, Width
from valuetree.decode.method import Guide, Method, Need, Search, Steps, softmax_choice
from valuetree.decode.tree import Node, Options

if TYPE_CHECKING:
    from valuetree.decode.models import Models


class State:
    """One token's statistics of a node, and of the action that leads to it."""

    __slots__ = ("children", "mean", "node", "options", "prior", "q", "reward", "value", "visits")

    def __init__(self, node: Node, value: float, prior: float = 1.0, reward: float = 0.0) -> None:
        self.node, self.prior, self.reward = node, prior, reward
        self.value = self.mean = self.q = value  # V, Vbar and Q.
        self.visits = 1
        self.options: Options | None = None
        self.children: list[State] = []  # The visited ones: always the first of the node's options.

    def copy(self) -> State:
        twin = State(self.node, self.value, self.prior, self.reward)
        twin.mean, twin.q, twin.visits = self.mean, self.q, self.visits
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

    def positions(self, tokens: int) -> int:
        return tokens + 2 * self.simulations

    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            node = yield from self.step(models, node, search)
        return node

    def step(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        root = yield from self.grow(models, node)
        if search.recording:
            search.trees.append(describe(root))
        return self.emit(root, search.rng).node

    def grow(self, models: Models, node: Node) -> Steps[State]:
        root = State(node, (yield from self.evaluate(models, node)))
        for _ in range(self.simulations):
            state, path = root, []
            while not state.node.done:
                path.append(state)
                # Expanded only now that a simulation passes through: most leaves never need the policy.
                options = state.options or (yield from self.expand(models, state, root))
                index = self.select(state, options.probabilities)
                if index == len(state.children):
                    leaf = state.node.child(options.tokens[index])
                    value = yield from self.evaluate(models, leaf, self.rehearse(root, "value"))
                    reward = -models.kl_coef * options.log_ratios[index]
                    state.children.append(State(leaf, value, options.probabilities[index], reward))
                    state = state.children[index]
                    break
                state = state.children[index]
            else:
                state.visits += 1  # A terminal node, reached again.
            self.backup(path, state, models.gamma)
        return root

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

    def expand(self, models: Models, state: State, root: State) -> Steps[Options]:
        state.options = yield from models.options(
            state.node, self.branching, self.prior_temperature, self.rehearse(root, "options")
        )
        return state.options

    def evaluate(self, models: Models, node: Node, then: Iterable[Node] = ()) -> Steps[float]:
        if self.guide == "reward" or (node.done and self.terminal_reward):
            return (yield from models.values([node], "reward"))[0]
        return (yield from models.value(node, then))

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

    def rehearse(self, root: State, wanted: Literal["value", "options"]) -> Iterator[Node]:
        """Guess which nodes will be asked about next, for a batch to take along. It changes no result.

        The remaining simulations run on a copy of the tree, where an unknown value is taken to be the parent's.
        """
        root = root.copy()
        while root.visits <= self.simulations:
            state, path = root, []
            while options := state.node.options:
                path.append(state)
                index = self.select(state, options.probabilities)
                if index == len(state.children):
                    leaf = state.node.child(options.tokens[index])
                    known = leaf.value if self.guide == "critic" else leaf.score
                    state.children.append(
                        State(leaf, state.value if known is None else known, options.probabilities[index])
                    )
                    state = state.children[index]
                    if wanted == "value":
                        yield leaf
                    break
                state = state.children[index]
            else:
                state.visits += 1
                if wanted == "options" and not state.node.done:
                    yield state.node
            self.backup(path, state, 1.0)

    def emit(self, root: State, rng: Random) -> State:
        prefix = root.node.prefix
        temperature = self.visit_temperature * (1 - prefix.depth / prefix.task.max_new_tokens if self.anneal else 1)
        if temperature == 0:
            return max(root.children, key=lambda child: (child.visits, -child.node.prefix.token))
        return root.children[softmax_choice([log(child.visits) / temperature for child in root.children], rng)]


def describe(state: State, root: bool = True) -> dict[str, Any]:
    """A search as plain data. The root lists its unvisited children too."""
    children = [describe(child, root=False) for child in state.children]
    if root and (options := state.options):
        unvisited = list(zip(options.tokens, options.probabilities, strict=True))[len(children) :]
        children += [{"token": token, "prior": prior, "visits": 0, "q": state.value} for token, prior in unvisited]
    own = {"token": state.node.prefix.token, "prior": state.prior, "visits": state.visits}
    return {**own, "q": state.mean if root else state.q, "value": state.value, "children": children}
