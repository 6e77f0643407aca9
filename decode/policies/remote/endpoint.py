"""An OpenAI-compatible server over HTTP: its key, retries, and requests side by side."""

import os
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, TypeVar

import urllib3

from valuetree.errors import ValuetreeError, brief

KEY_VARIABLE = "VALUETREE_API_KEY"
_RETRIED = frozenset({408, 429, *range(500, 600)} - {501})
_LONGEST_WAIT = 60

T = TypeVar("T")


class RefusedError(ValuetreeError):
    """The server is up, but it does not give what was asked."""


class UnavailableError(ValuetreeError):
    """The server cannot be used, whatever is asked."""


class Endpoint:
    """Threads may share it. Nothing that it raises holds the key."""

    def __init__(self, url: str, concurrency: int, timeout: float, retries: int) -> None:
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = base if urllib3.util.parse_url(base).path else f"{base}/v1"
        self.concurrency = concurrency
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValuetreeError(f"{KEY_VARIABLE} has characters that no key has: set it again")
        self._retry = urllib3.Retry(
            total=retries,
            allowed_methods=None,  # A completion changes nothing, so a POST may be repeated.
            status_forcelist=_RETRIED,
            backoff_factor=0.5,
            backoff_jitter=0.25,
            backoff_max=_LONGEST_WAIT,
            retry_after_max=_LONGEST_WAIT,
            raise_on_status=False,
        )
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = urllib3.PoolManager(headers=headers, maxsize=concurrency, timeout=timeout)
        # Unlike an executor's, these threads do not keep a stopped program alive.
        self._threads = ThreadPool(concurrency)
        weakref.finalize(self, self._threads.terminate)

    def models(self) -> list[dict[str, Any]]:
        """The cards of the models that it lists, if any. A wrong address fails at once."""

        def cards(answer: Any) -> list[dict[str, Any]]:
            return [card | {"id": str(card["id"])} for card in answer["data"]]

        try:
            return self._request("GET", "models", None, cards, connect=0)
        except RefusedError:
            return []

    def get(self, route: str, read: Callable[[Any], T]) -> T:
        """What `read` makes of the answer. A route that starts with a slash is outside /v1."""
        return self._request("GET", route, None, read)

    def post(self, route: str, body: dict[str, Any], read: Callable[[Any], T]) -> T:
        """Like `get`, with a body."""
        return self._request("POST", route, body, read)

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

    def _request(
        self, method: str, route: str, body: Any, read: Callable[[Any], T], **retry: int
    ) -> T:
        url = self.url.removesuffix("/v1") + route if route[0] == "/" else f"{self.url}/{route}"
        retries = self._retry.new(**retry)
        try:
            response = self._http.request(method, url, json=body, retries=retries, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            reason = self._without_key(brief(getattr(error, "reason", None) or error))
            raise UnavailableError(
                f"{self.url} does not answer: start the server or raise --server_timeout, and run "
                f"the same command again ({reason})"
            ) from None
        if response.status != 200:
            raise self._error(url, response)
        try:
            return read(response.json())
        except (LookupError, TypeError, ValueError, AttributeError):
            raise RefusedError(
                f"{url} did not answer as expected: check --server ({self._quoted(response)})"
            ) from None

    def _error(self, url: str, response: urllib3.BaseHTTPResponse) -> ValuetreeError:
        answered = f"{url} answered {response.status}"
        if response.status in (401, 403):  # Such an answer may quote a part of the key.
            return UnavailableError(f"{answered}: set {KEY_VARIABLE} to the server's key")
        if response.status in _RETRIED:
            return UnavailableError(
                f"{answered} to every attempt: run the same command again later, or lower "
                f"--concurrency ({self._quoted(response)})"
            )
        hint = ""
        if response.status in (404, 405):
            hint = ": check --server and --model, and add --chat if it serves only chats"
        return RefusedError(f"{answered}{hint} ({self._quoted(response)})")

    def _quoted(self, response: urllib3.BaseHTTPResponse) -> str:
        """The message of an OpenAI error, or else the start of the body."""
        try:
            text = str(response.json()["error"]["message"])
        except (LookupError, TypeError, ValueError):
            text = response.data.decode(errors="replace")
        words = " ".join(self._without_key(text).split())
        return "".join(filter(str.isprintable, words))[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text
