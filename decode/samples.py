"""One sample while the engine works on it."""

from collections.abc import Generator
from random import Random
from typing import Any

from valuetree.decode.divergence import measure
from valuetree.decode.jobs import Decided, Divergence, Finished, Job, JobSettings
from valuetree.decode.prefix import Node, Prefix
from valuetree.decode.queries import Request, Steps, ValueQuery
from valuetree.decode.search import Search
from valuetree.errors import ValuetreeError

_NO_REQUEST = Request("critic", ValueQuery("critic"), ())


def begin(settings: JobSettings, root: Node, search: Search) -> Steps[Node]:
    """The method's generator for one sample."""
    steps = settings.method.decode(root, search)
    if not isinstance(steps, Generator):
        name = type(settings.method).__name__
        raise ValuetreeError(f"{name}.decode must ask `search` with `yield from`")
    return steps


class RunningSample:
    """A method's generator, and the request that it is waiting on."""

    __slots__ = ("_result", "_steps", "job", "request", "sample", "search", "settings")

    def __init__(self, job: Job, sample: int, root: Node) -> None:
        self.job = job
        self.sample = sample
        self.settings = settings = job.settings
        self.search = Search(
            Random(f"{settings.seed}/{job.number}/{sample}"),
            settings.banned,
            settings.kl_coef,
            settings.gamma,
            settings.keep_logprobs,
            recording=sample == job.recorded,
            choices=[] if settings.measures_kl else None,
            takes_blocks=settings.roles.takes_blocks,
        )
        self.request = _NO_REQUEST
        self._steps: Steps[Any] = begin(settings, root, self.search)
        self._result: Prefix | None = None

    def resume(self, answer: Any) -> Finished | None:
        """Run on to the next request that needs a model, or to the end."""
        try:
            self.request = self._next_request(answer)
        except StopIteration as end:
            outcome = end.value
        else:
            return None
        if self._result is not None:
            return self._finished(self._result, outcome)
        if not isinstance(outcome, Node) or not outcome.done:
            raise ValuetreeError(f"{self._method_name}.decode must return a finished node")
        self._result = outcome.prefix
        self._steps = measure(self._result, self.search, self.settings.roles)
        return self.resume(None)

    def _next_request(self, answer: Any) -> Request:
        while True:
            request = self._steps.send(answer)
            if type(request) is not Request:
                raise ValuetreeError(
                    f"{self._method_name}.decode must use `yield from`, never a bare `yield`"
                )
            role, query, prefixes, _ = request
            if not prefixes:
                answer = []
                continue
            prefix = prefixes[0]
            if len(prefixes) > 1 or not prefix.prefetched or query not in prefix.prefetched:
                return request
            prefix.answers[query] = prefix.prefetched.pop(query)
            answer = [prefix.answers[query]]
            self.settings.roles.count_guesses(role, -1)

    def _finished(self, last: Prefix, divergence: Divergence | None) -> Finished:
        path = last.generated()
        task = last.task
        stopped = last.token in task.stop or (task.stop_texts and last.ends_in(task.stop_texts))
        return Finished(
            self.job,
            self.sample,
            tokens=[prefix.token for prefix in path],
            reason="stop" if stopped else "length",
            logprobs=[prefix.logprob for prefix in path],
            trees=self.search.trees,
            divergence=divergence,
            choices=self.search.choices or (),
        )

    def decided(self, known: int) -> Decided | None:
        """The tokens that are fixed, if there are more than the `known` ones."""
        prefixes = set(self.search.decided)
        while len(prefixes) > 1:
            deepest = max(prefixes, key=lambda prefix: prefix.depth)
            prefixes = prefixes - {deepest} | {deepest.parent or deepest}
        common = next(iter(prefixes), None)
        if common is None or common.depth <= known:
            return None
        return Decided(self.job, self.sample, common.tokens())

    def path(self, length: int) -> list[Prefix]:
        """The first positions of its result, as far as they are decided."""
        return (self._result or self.search.decided[0]).generated()[:length]

    def close(self) -> None:
        """Let go of its tree."""
        self._steps.close()
        self._result = None
        self.search.remaining = None
        self.search.decided = ()
        self.request = _NO_REQUEST

    @property
    def _method_name(self) -> str:
        return type(self.settings.method).__name__
