"""An OpenAI-compatible server over HTTP: its key, deadlines, retries, and requests side by side."""

import json
import os
import random
import re
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from threading import Thread
from typing import Any, TypeVar

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, InvalidHeader

from valuetree.errors import UnavailableError, ValuetreeError, brief
from valuetree.runtime.console import warn

KEY_VARIABLE = "VALUETREE_SERVER_KEY"
_RETRIED = frozenset({408, 429, *range(500, 600)} - {501})
_LONGEST_WAIT = 60
_MOST_BYTES = 2**28
# An error that names max_tokens may also mean that the text is too long.
_OTHER_NAME = re.compile(r"(?i)use\W+max_completion|unknown|unrecognized|unsupported|not permitted")

T = TypeVar("T")
Json = Mapping[str, Any]


class RefusedError(ValuetreeError):
    """The server is up, but it does not give what was asked."""

    said = ""
    """Its own words, if it took the request to be mistaken."""


class ForbiddenError(UnavailableError):
    """The key is missing or wrong, or does not open this route."""


class BrokenError(Exception):
    """A response with the status 200 is no whole answer. The request is repeated."""


class Endpoint:
    """Threads may share it. Nothing that it raises holds the key."""

    def __init__(self, url: str, concurrency: int, timeout: float, retries: int) -> None:
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = base if urllib3.util.parse_url(base).path else f"{base}/v1"
        self.concurrency = concurrency
        self._timeout = timeout
        self._retries = retries
        self._has_answered = False
        self._refused: set[tuple[str, str]] = set()
        """Each route with a field that it is known to refuse."""
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValuetreeError(f"{KEY_VARIABLE} has characters that no key has: set it again")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = urllib3.PoolManager(
            headers=headers, maxsize=concurrency, timeout=timeout, retries=False
        )
        # Unlike an executor's, these threads do not keep a stopped program alive.
        self._threads = ThreadPool(concurrency)
        weakref.finalize(self, self._threads.terminate)

    def post(self, route: str, body: Json, read: Callable[[bytes], T], spare: Json) -> T:
        """`ask` for a completion, with any of the `spare` fields that the server will take."""
        refused = {name for name in (*spare, "max_tokens") if (route, name) in self._refused}
        while True:
            sent = {name: spare[name] for name in spare if name not in refused} | dict(body)
            if "max_tokens" in refused:
                sent["max_completion_tokens"] = sent.pop("max_tokens")
            try:
                answer = self.ask(route, read, sent)
                break
            except RefusedError as error:
                changeable = sent.keys() - body.keys() & spare.keys()
                if "max_tokens" in sent and _OTHER_NAME.search(error.said):
                    changeable.add("max_tokens")
                named = [word for word in re.findall(r"\w+", error.said) if word in changeable]
                if not named:
                    raise
                refused.add(named[0])
        is_news = "seed" in refused and (route, "seed") not in self._refused
        self._refused |= {(route, name) for name in refused}
        if is_news:
            warn(f"{self.url} takes no seed, so its samples cannot be repeated")
        return answer

    def ask(self, route: str, read: Callable[[bytes], T], body: Json | None = None) -> T:
        """What `read` makes of the answer. A route that starts with a slash is outside /v1."""
        url = self.url.removesuffix("/v1") + route if route[0] == "/" else f"{self.url}/{route}"
        for attempt in range(self._retries + 1):
            wait = 2**attempt * random.uniform(0.5, 0.75)
            try:
                response, content = self._within_deadline(url, body)
                self._has_answered = True
                if response.status == 200:
                    return read(content)
                problem = self._bad_status(url, response.status, content)
                wait = max(wait, _seconds(response.headers.get("Retry-After", "")))
            except (HTTPError, TimeoutError) as error:
                problem = (
                    f"{self.url} does not answer: start the server or raise --server_timeout, and "
                    f"run the same command again ({self._quoted(brief(error).encode())})"
                )
                if isinstance(error, ConnectTimeoutError) and not self._has_answered:
                    break  # Nothing listens there, which is more likely a wrong address.
            except BrokenError as error:
                problem = f"{url} gave no whole answer: {self._quoted(str(error).encode())}"
            except (ValueError, LookupError):
                said = self._quoted(content)
                problem = f"{url} did not answer as expected: check --server ({said})"
            if attempt < self._retries:
                time.sleep(min(wait, _LONGEST_WAIT))
        raise UnavailableError(problem)

    def start(self, calls: Sequence[Callable[[], T]]) -> list["AsyncResult[T]"]:
        """Run calls in the background. Once one has lost the server, the rest do not try."""
        lost: list[UnavailableError] = []

        def run(call: Callable[[], T]) -> T:
            if lost:
                raise UnavailableError(*lost[0].args)
            try:
                return call()
            except UnavailableError as error:
                lost.append(error)
                raise

        return [self._threads.apply_async(run, [call]) for call in calls]

    def _within_deadline(self, url: str, body: Json | None) -> tuple[Any, bytes]:
        """urllib3's timeout is for each read, so an answer that trickles would never reach it."""
        deadline = time.monotonic() + self._timeout
        answer: Future[tuple[Any, bytes]] = Future()

        def fetch() -> None:
            try:
                method = "GET" if body is None else "POST"
                options: Json = {"json": body, "redirect": False, "preload_content": False}
                with self._http.request(method, url, **options) as response:
                    content = bytearray()
                    while time.monotonic() < deadline and (piece := response.read1(2**16)):
                        content += piece
                        if len(content) > _MOST_BYTES:
                            raise BrokenError("it went on without end")
                answer.set_result((response, bytes(content)))
            except Exception as error:
                answer.set_exception(error)

        Thread(target=fetch, daemon=True).start()
        return answer.result(deadline - time.monotonic())

    def _bad_status(self, url: str, status: int, content: bytes) -> str:
        """The problem, if another attempt may do better. Any other is raised."""
        answered = f"{url} answered {status}"
        if status in (401, 403):  # Such an answer may quote a part of the key.
            raise ForbiddenError(f"{answered}: set {KEY_VARIABLE} to the server's key")
        said = self._quoted(content)
        if status in _RETRIED:
            fix = "run the same command again later, or lower --concurrency"
            return f"{answered} to every attempt: {fix} ({said})"
        if status in (404, 405):
            answered += ": check --server and --model, and add --chat if it serves only chats"
        refusal = RefusedError(f"{answered} ({said})")
        refusal.said = said if status in (400, 422) else ""
        raise refusal

    def _quoted(self, content: bytes) -> str:
        """The message of an OpenAI error, or else the start of the body."""
        text = content.decode(errors="replace")
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            text = str(json.loads(text)["error"]["message"])
        if self._key:
            text = text.replace(self._key, "***")
        return "".join(filter(str.isprintable, " ".join(text[:3000].split())))[:300]


def _seconds(retry_after: str) -> float:
    """The header may hold a fraction, which urllib3 refuses, or a date."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().parse_retry_after(retry_after)
    return 0
