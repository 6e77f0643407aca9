"""The methods straight from their definitions: no cache, no batch, and none of the engine."""

from math import exp, inf, log, sqrt

import torch
import torch.nn.functional as F

from valuetree.models.structure import backbone


@torch.no_grad()
def logits(model, tokens, banned=()):
    found = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].double()
    found[list(banned)] = -inf
    return found


@torch.no_grad()
def states(model, tokens):
    return backbone(model)(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state[0]


def mcts(prompt, length, stop, policy, value, score, reference, settings, beta, gamma, rng):
    """`policy` and `reference` map tokens to logits; `value` and `score` map them to numbers."""
    tokens = list(prompt)

    def terminal(state):
        written = len(state) - len(prompt)
        return written > 0 and (written == length or state[-1] in stop)

    def evaluate(state):
        by_reward = settings.guide == "reward" or (settings.terminal_reward and terminal(state))
        node = {"N": 1, "V": (score if by_reward else value)(state), "edges": {}}
        node["mean"] = node["V"]
        if not terminal(state):
            own = policy(state)
            priors = (own / settings.prior_temperature).softmax(0)
            kl = torch.zeros(len(own))
            if settings.kl_term:
                kl = own.log_softmax(0) - reference(state).log_softmax(0)
            for token in own.argsort(descending=True)[: settings.branching].tolist():
                node["edges"][token] = {
                    "p": float(priors[token]),
                    "Q": node["V"],
                    "r": -beta * float(kl[token]),
                    "to": None,
                }
        return node

    def visits(edge):
        return edge["to"]["N"] if edge["to"] else 0

    def simulate(node, state):
        if not terminal(state):
            bonus = settings.c_puct * sqrt(node["N"])
            token, edge = max(
                node["edges"].items(),
                key=lambda item: item[1]["Q"] + bonus * item[1]["p"] / (1 + visits(item[1])),
            )
            if edge["to"]:
                simulate(edge["to"], [*state, token])
            else:
                edge["to"] = evaluate([*state, token])
            edge["Q"] = edge["r"] + gamma * edge["to"]["mean"]
            terms = [(visits(each), each["Q"]) for each in node["edges"].values()]
            if settings.count_own_value:
                terms.append((1, node["V"]))
            node["mean"] = sum(n * q for n, q in terms) / sum(n for n, _ in terms)
        node["N"] += 1

    while not terminal(tokens):
        root = evaluate(tokens)
        for _ in range(settings.simulations):
            simulate(root, tokens)
        counts = {token: visits(edge) for token, edge in root["edges"].items() if edge["to"]}
        assert sum(counts.values()) == settings.simulations
        heat = settings.visit_temperature
        if settings.anneal:
            heat *= 1 - (len(tokens) - len(prompt)) / length
        most = max(counts.values())
        if heat == 0:
            tokens.append(min(token for token, count in counts.items() if count == most))
        else:
            weights = [exp(log(count / most) / heat) for count in counts.values()]
            tokens += rng.choices(list(counts), weights)
    return tokens[len(prompt) :]


def contrastive_scores(expert, amateur, prompt, new, settings):
    strong = logits(expert, prompt + new).softmax(0)
    context = prompt[-1:] if settings.amateur_context == "last-token" else prompt
    weak = (logits(amateur, context + new) / settings.amateur_temperature).softmax(0)
    return {
        token: log(p / weak[token])
        for token, p in enumerate(strong.tolist())
        if p >= settings.alpha * strong.max()
    }


def contrastive_decoding(expert, amateur, prompt, length, stop, settings):
    beams = [(0.0, [])]
    for _ in range(length):
        longer = []
        for total, new in beams:
            if new and new[-1] in stop:
                longer.append((total, new))
            else:
                scores = contrastive_scores(expert, amateur, prompt, new, settings)
                longer += [(total + score, [*new, token]) for token, score in scores.items()]
        beams = sorted(longer, reverse=True)[: settings.num_beams]
    return beams[0][1]


def contrastive_search(model, prompt, length, stop, settings):
    new = []
    while len(new) < length and not (new and new[-1] in stop):
        probabilities = logits(model, prompt + new).softmax(0)
        scores = {}
        for token in probabilities.topk(settings.branching).indices.tolist():
            hidden = states(model, [*prompt, *new, token])
            likeness = F.cosine_similarity(hidden[-1:], hidden[:-1]).max()
            alpha = settings.penalty_alpha
            scores[token] = (1 - alpha) * probabilities[token] - alpha * likeness
        new.append(max(scores, key=scores.get))
    return new
