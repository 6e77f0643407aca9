"""`valuetree serve` in a thread of the test's own process, on a free port of 127.0.0.1."""

import json
import threading
import time
from contextlib import contextmanager
from functools import cached_property

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from valuetree.commands import serve
from valuetree.serve.models import ServedModels
from valuetree.serve.server import Server


class Served:
    """A running server, and ways to ask it."""

    def __init__(self, root, models, key):
        self.root = root
        self.url = f"{root}/v1"
        self.models = models
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._key = key
        # Reading the certificates would take longer than most tests.
        self.http = httpx.Client(
            base_url=root, headers=headers, timeout=60, trust_env=False, verify=False
        )

    @cached_property
    def client(self):
        key = self._key or "none"
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)

    def post(self, **body):
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.http.post(route, json=body)

    def ask(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()

    def texts(self, **body):
        return [choice["text"] for choice in self.ask(**body)["choices"]]

    def chunks(self, **body):
        *events, done, end = self.post(stream=True, **body).text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def script(self, monkeypatch, method, text):
        """Has a method write a text, and then end."""

        def decode(_, node, search):
            for token in self.models.tokenization.tokenizer(f"{text}<eos>").input_ids:
                if not node.done:
                    yield from search.options(node, 1)
                    node = node.child(token)
                    search.decide(node)
            return node

        monkeypatch.setattr(method, "decode", decode)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == name]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def serving(config=None, loaded=None, **flags):
    """`flags` are those of the command, and `loaded` another server's models. Yields a `Served`."""
    settings, decoding = serve.check(config or {}, flags)
    models = loaded or ServedModels(settings, decoding)
    server = Server(settings, models)
    with serve.bound_socket("127.0.0.1", 0) as bound:
        bound.listen()
        thread = threading.Thread(target=server.run, args=[bound], daemon=True)
        thread.start()
        key = settings.api_key and settings.api_key.get_secret_value()
        served = Served(f"http://127.0.0.1:{bound.getsockname()[1]}", models, key)
        served.server, served.listening, served.thread = server, bound, thread
        try:
            yield served
        finally:
            served.http.close()
            server.http.should_exit = True
            thread.join()
