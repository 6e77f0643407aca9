"""One sample while the engine works on it."""

from collections.abc import Generator, Sequence
from random import Random
from typing import Any

from valuetree.decode.context import Search
from valuetree.decode.engine.divergence import measure, moved
from valuetree.decode.engine.jobs import Decided, Divergence, Finished, Job, JobSettings
from valuetree.decode.requests import PromptRequest, Request, RunsRequest, Steps
from valuetree.decode.tree import Node, Prefix
from valuetree.errors import ValuetreeError
from valuetree.runtime.batching import sizes_for

_NO_REQUEST = Request("policy", ())


def begin(settings: JobSettings, root: Node, search: Search) -> Steps[Node]:
    """The method's generator for one sample."""
    steps = settings.method.decode(root, search)
    if not isinstance(steps, Generator):
        name = type(settings.method).__name__
        raise ValuetreeError(f"{name}.decode must ask `search` with `yield from`")
    return steps


def _after_the_prompt(root: Prefix, chunk: int, steps: Steps[Node]) -> Steps[Node]:
    """A long prompt is read a chunk a step, so that it stalls no other sample."""
    for length in range(chunk, len(root.task.ids), chunk):
        yield PromptRequest("policy", [root], length)
    return (yield from steps)


class RunningSample:
    """A method's generator, and the request that it is waiting on."""

    __slots__ = (
        "_moved",
        "_path",
        "_result",
        "_steps",
        "job",
        "request",
        "sample",
        "search",
        "settings",
    )

    def __init__(self, job: Job, sample: int, root: Node) -> None:
        self.job = job
        self.sample = sample
        self.settings = settings = job.settings
        self.search = Search(
            Random(f"{settings.seed}/{job.number}/{sample}"),
            settings.banned,
            settings.kl_coef,
            settings.gamma,
            recording=sample == job.recorded,
            logprobs=[] if settings.keep_logprobs else None,
            choices=[] if settings.measures_kl else None,
            takes_blocks=settings.roles.takes_blocks,
        )
        self.request = _NO_REQUEST
        self._steps: Steps[Any] = begin(settings, root, self.search)
        chunk = sizes_for(settings.roles.device).prompt_chunk
        if len(job.task.ids) > chunk:
            self._steps = _after_the_prompt(root.prefix, chunk, self._steps)
        self._result: Prefix | None = None
        self._path: list[Prefix] = []
        self._moved: list[float] = []

    def resume(self) -> Finished | None:
        """Run on to the next request that needs a model, or to the end."""
        try:
            request = next(self._steps)
            while self._is_answered(request):
                request = next(self._steps)
        except StopIteration as end:
            outcome = end.value
        else:
            self.request = request
            return None
        if self._result is not None:
            return self._finished(self._result, outcome)
        if not isinstance(outcome, Node) or not outcome.done:
            raise ValuetreeError(f"{self._method_name}.decode must return a finished node")
        self._result = outcome.prefix
        self._steps = measure(self._result, self.search, self.settings.roles)
        return self.resume()

    def _is_answered(self, request: Request) -> bool:
        """Whether prefetch has its answer."""
        if not isinstance(request, Request):
            raise ValuetreeError(
                f"{self._method_name}.decode must use `yield from`, never a bare `yield`"
            )
        prefix = request.prefixes[0]
        if (
            not prefix.prefetched
            or len(request.prefixes) > 1
            or request.key not in prefix.prefetched
        ):
            return False
        prefix.answers[request.key] = prefix.prefetched.pop(request.key)
        self.settings.roles.count_guesses(request.role, -1)
        return True

    def _finished(self, last: Prefix, divergence: Divergence | None) -> Finished:
        self._path = last.generated()
        task = last.task
        stopped = last.token in task.stop or (task.stop_texts and last.ends_in(task.stop_texts))
        return Finished(
            self.job,
            self.sample,
            tokens=[prefix.token for prefix in self._path],
            reason="stop" if stopped else "length",
            logprobs=self.search.logprobs or [],
            trees=self.search.trees,
            divergence=divergence,
            choices=self.search.choices or (),
            log_ratios=self._log_ratios(),
        )

    @property
    def depth(self) -> int:
        """About how many tokens it has written."""
        if isinstance(self.request, RunsRequest):
            return self.request.runs[0].node.prefix.depth
        return max(self.request.prefixes[0].depth - 1, 0)

    def decided(self, known: int) -> Decided | None:
        """The tokens that are fixed, if there are more than the `known` ones."""
        if isinstance(self.request, RunsRequest) and self.request.decides:
            self.search.decide(self.request.runs[0].node)
        prefixes = set(self.search.decided)
        while len(prefixes) > 1:
            deepest = max(prefixes, key=lambda prefix: prefix.depth)
            prefixes = prefixes - {deepest} | {deepest.parent or deepest}
        common = next(iter(prefixes), None)
        if common is None or common.depth <= known:
            return None
        self._path += common.generated(len(self._path))
        tokens = [prefix.token for prefix in self._path]
        return Decided(self.job, self.sample, tokens, self._log_ratios())

    def _log_ratios(self) -> Sequence[float]:
        if self.settings.notes_log_ratios:
            self._moved += moved(self._path[len(self._moved) :], self.search, self.settings)
        return tuple(self._moved)

    @property
    def path(self) -> Sequence[Prefix]:
        """The positions of its last event's tokens."""
        return self._path

    def close(self) -> None:
        """Let go of its tree."""
        self._steps.close()
        self._result = None
        self._path = []
        self.search.remaining = None
        self.search.decided = ()
        self.request = _NO_REQUEST

    @property
    def _method_name(self) -> str:
        return type(self.settings.method).__name__
