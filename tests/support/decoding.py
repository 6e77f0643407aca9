"""Decoding with models that a test has made."""



from valuetree.config.settings import ModelSettings
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.prefix import Node, Task
from valuetree.session import Session


def decode(models, method, prompts, length, stop=(), samples=1, seed=0, batch_size=64, budget=None):
    """Token ids by (prompt, sample), from the engine."""
    jobs = [Job(number, Task(ids, length, frozenset(stop)), range(samples)) for number, ids in enumerate(prompts)]
    return {
        (each.number, each.sample): each.tokens for each in Driver(models, method, seed, batch_size, budget).run(jobs)
    }


def probe(run):
    """As our decoding loads a run: the log-probability of token 7 after 4, 5, 6, and the value of all four."""
    session = Session(ModelSettings(checkpoint=str(run)))
    (policy, _), (critic, _) = session.backend("policy"), session.backend("critic")
    node = Node.root(Task([4, 5, 6], 1))
    return float(policy.logits([node.prefix]).log_softmax(1)[0, 7]), float(critic.values([node.child(7).prefix]))


