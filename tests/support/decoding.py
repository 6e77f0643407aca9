"""Decoding with models that a test has made."""

from tests.support.toy import Toy
from valuetree.config.settings import ModelSettings
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.engine.jobs import Job, JobSettings, Roles
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.load import Models
from valuetree.networks import Networks


def roles(policy, critic=None, reference=None, amateur=None, reward=None):
    """From back ends or toys."""
    networks = {"policy": policy, "reference": reference, "amateur": amateur}
    policies = {role: LocalPolicy(each, role) for role, each in networks.items() if each}
    if critic and not isinstance(critic, Toy):
        critic = LocalCritic(critic)
    return Roles(**policies, critic=critic, reward=reward, ranking=reward)


def finished(roles, method, task, samples=1, recorded=None, **settings):
    """One task's samples."""
    job = Job(JobSettings(method, roles, **settings), 0, task, range(samples), recorded)
    return SharedEngine().in_order([job])


def streamed(roles, method, task):
    return list(SharedEngine().text(Job(JobSettings(method, roles), 0, task, streams=True)))


def decode(roles, method, prompts, length, stop=(), samples=1, batch_size=64, **settings):
    """Token ids by (prompt, sample)."""
    shared = JobSettings(method, roles, batch_size=batch_size, **settings)
    tasks = [Task(ids, length, frozenset(stop)) for ids in prompts]
    jobs = [Job(shared, number, task, range(samples)) for number, task in enumerate(tasks)]
    return {(each.job.number, each.sample): each.tokens for each in SharedEngine().in_order(jobs)}


def probe(run):
    """As decoding loads a run: the log-probability of 7 after 4, 5, 6, and the four's value."""
    networks = Networks(Models(ModelSettings(checkpoint=str(run))))
    node = Node.root(Task([4, 5, 6], 1))
    logits = networks.local_policy("policy").logits([node.prefix], frozenset())
    critic = networks.critic()
    [parts] = critic.values([node.child(7).prefix]).tolist()
    value = sum(weight * part for weight, part in zip(critic.weights, parts, strict=True))
    return float(logits.log_softmax(1)[0, 7]), value
