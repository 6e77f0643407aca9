"""An OpenAI-compatible server that gives only text, and that fails when it is told to."""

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


class TextServer(ThreadingHTTPServer):
    """A word is a token, and the words follow from the seed."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["words"]
        self.key = None
        self.faults = []
        """For the next completions in turn: a status, "hang", "drop" or "garbage"."""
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


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def fail(self, status, message):
        """Careless servers quote the key."""
        self.reply(status, {"error": {"message": f"{message} {self.headers['Authorization']}"}})

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.fail(401, "wrong key")
        return self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.keys() - OPENAI_FIELDS:
            return self.fail(400, f"unknown fields {sorted(body.keys() - OPENAI_FIELDS)}")
        if self.path != ("/v1/chat/completions" if "messages" in body else "/v1/completions"):
            return self.fail(404, "no such route")
        length = min(body["max_tokens"], server.ends_after or body["max_tokens"])
        text = "".join(Random(body["seed"]).choices(WORDS, k=length))
        with server.lock:
            fault = server.next_fault()
            if fault is None:
                server.served.append((body, text))
                server.in_flight += 1
                server.most_in_flight = max(server.most_in_flight, server.in_flight)
        if fault is not None:
            return self.misbehave(fault)
        if server.together:
            server.together.wait(30)
        with server.lock:
            server.in_flight -= 1
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice["finish_reason"] = "length" if length == body["max_tokens"] else "stop"
        return self.reply(200, {"choices": [choice], "usage": {"completion_tokens": length}})

    def misbehave(self, fault):
        if fault == "hang":
            self.server.closing.wait(30)
        elif fault == "garbage":
            self.reply(200, b"<html>\x1b[31mhello")
        elif fault != "drop":
            self.fail(fault, "not now")


@contextmanager
def text_server():
    with TextServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
