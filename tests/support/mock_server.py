"""An OpenAI-compatible server that gives text or vLLM's tokens, and fails when it is told to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

WORDS = [" cat", " sat", " on", " naïve", " 猫", " 42", ".", "\n"]
OPENAI_FIELDS = {
    "model",
    "prompt",
    "messages",
    "max_tokens",
    "seed",
    "temperature",
    "top_p",
    "stop",
}
SLOW_FAULTS = ["hang", "slow head", "slow body"]
ODD_BODIES = {
    "garbage": b"<html>\x1b[31mhello",
    "half a body": b'{"choices": [{"text": "a',
    "an error": b'{"error": {"message": "overloaded"}}',
    "deep": b"[" * 100_000,
    "half a character": b'{"choices": [{"text": "\\ud800", "finish_reason": "stop"}]}',
}
ODD_CHOICES = {
    "abort": {"finish_reason": "abort"},
    "error": {"finish_reason": "error"},
    "filtered": {"finish_reason": "content_filter"},
    "no reason": {"finish_reason": None},
    "cut": {"finish_reason": "length"},
    "no text": {"finish_reason": "stop", "text": 3, "message": {"content": 3}},
    "no tokens": {"finish_reason": "stop", "token_ids": [-1]},
}
ODD_REPLIES = {
    "no choices": {"choices": []},
    "no count": {"usage": {"completion_tokens": "many"}},
    "another model": {"model": "fallback"},
}
FAULTS = [429, 500, 503, "drop", *ODD_BODIES, *ODD_CHOICES, *ODD_REPLIES]


class MockServer(ThreadingHTTPServer):
    """A word is a token, and the words follow from the seed."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["words"]
        self.owner = None
        self.tokenizer = None
        """With one, it gives tokens."""
        self.weights = 0
        self.key = None
        self.intercept = lambda path, body: None
        """May answer in its place, with a status and a value."""
        self.faults = []
        """For the next completions in turn: a status, or the name of another fault."""
        self.dies_after = None
        self.ends_after = None
        self.together = None
        """A barrier at which requests wait for each other."""
        self.served = []
        """The body and the text of each completion."""
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def next_fault(self):
        if self.dies_after is not None and len(self.served) >= self.dies_after:
            return "drop"
        return self.faults.pop(0) if self.faults else None

    def choice(self, body, prompt, length):
        rng = Random(body.get("seed"))
        text = "".join(rng.choices(WORDS, k=length))
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice["finish_reason"] = "length" if length == body["max_tokens"] else "stop"
        if self.tokenizer:
            ids = self.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
            letters = range(3, len(self.tokenizer))
            choice |= {"prompt_token_ids": ids, "token_ids": rng.choices(letters, k=length)}
            listed = Random(str(ids)).sample(letters, body.get("logprobs", 0))
            top = {f"token_id:{id}": -1 - self.weights - rank for rank, id in enumerate(listed)}
            choice["logprobs"] = {"top_logprobs": [top] * length}
        return text, choice


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            if status == 429:
                self.send_header("Retry-After", "2.5")
            self.end_headers()
            self.wfile.write(data)

    def fail(self, status, message):
        """Careless servers quote the key."""
        self.reply(status, {"error": {"message": f"{message} {self.headers['Authorization']}"}})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.fail(401, "wrong key")
        if answer := server.intercept(self.path, body):
            return self.reply(*answer)
        if self.path == "/v1/models":
            cards = [{"id": name, "owned_by": server.owner} for name in server.models]
            return self.reply(200, {"data": cards})
        if self.path != ("/v1/chat/completions" if "messages" in body else "/v1/completions"):
            return self.fail(404, "no such route")
        if body.keys() - OPENAI_FIELDS and not server.owner:
            return self.fail(400, f"unknown fields {sorted(body.keys() - OPENAI_FIELDS)}")
        return self.complete(body)

    do_GET = do_POST

    def complete(self, body):
        server = self.server
        length = min(body["max_tokens"], server.ends_after or body["max_tokens"])
        prompt = body.get("prompt", "")
        prompts = prompt if prompt and isinstance(prompt[0], list) else [prompt]
        with server.lock:
            fault = server.next_fault()
            length = length // 2 if fault in ODD_CHOICES else length
            texts, choices = zip(*(server.choice(body, p, length) for p in prompts), strict=True)
            if fault is None:
                server.served.append((body, texts[0]))
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        if server.together:
            server.together.wait(30)
        with server.lock:
            server.in_flight -= 1
        odd = ODD_CHOICES.get(fault, {})
        choices = [each | {"index": index} | odd for index, each in enumerate(choices)]
        usage = {"prompt_tokens": 1, "completion_tokens": length, "total_tokens": 1 + length}
        reply = {"model": "words", "choices": choices, "usage": usage}
        if fault in SLOW_FAULTS:
            self.trickle(fault)
        elif isinstance(fault, int):
            self.fail(fault, "not now")
        elif fault != "drop":
            self.reply(200, ODD_BODIES.get(fault) or reply | ODD_REPLIES.get(fault, {}))

    def trickle(self, fault):
        """A space now and then, until the server closes."""
        starts = {"slow head": b"HTTP/1.1 200 OK\r\nWait:", "slow body": b"HTTP/1.1 200 OK\r\n\r\n"}
        with suppress(OSError):
            self.wfile.write(starts.get(fault, b""))
            while not self.server.closing.wait(0.02):
                self.wfile.write(b" " * (fault in starts))


@contextmanager
def mock_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
