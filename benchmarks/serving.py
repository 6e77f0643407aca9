"""The speed and endurance of `valuetree serve`, as ratios from one run. See docs/serving.md."""

import argparse
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from valuetree import Decoder

Body = dict[str, Any]
PARTS = ("throughput", "guided", "first-token", "endurance")
VALUETREE = [sys.executable, "-m", "valuetree"]
TRANSFORMERS = [str(Path(sys.executable).with_name("transformers")), "serve"]
# Left to itself, continuous batching takes most of the machine's memory for its cache.
BATCHING = "--continuous-batching --cb-block-size 32 --cb-num-blocks 256 --cb-max-batch-tokens 512"
THINGS = ("dog", "king", "ship", "storm", "garden", "robot", "river", "clock", "fox", "train")
KINDS = ("lost", "brave", "tiny", "old", "quiet", "strange", "golden", "happy", "broken", "wild")
SUBJECTS = [f"{kind} {thing}" for kind in KINDS for thing in THINGS]
SEARCHES = 8

# Small, so that thousands take minutes. Each is listed as often as it is to come.
GOOD: list[Body] = [
    *[{"model": "unsteered"}] * 8,
    *[{"model": "guided", "strength": 4}] * 3,
    {"model": "unsteered", "echo": True, "logprobs": 5},
    {"model": "sample", "n": 2, "stop": "."},
    {"model": "greedy", "return_values": True},
    {"model": "best-of-n", "candidates": 2},
    {"model": "mcts", "simulations": 2, "branching": 2},
]
BAD: list[Body] = [
    {"max_tokens": 10**6},
    {"n": 10**4},
    {"prompt": [-1]},
    {"model": "contrastive-decoding"},
    {"model": "mcts", "simulations": 10**4},
    {"reward": "mine.py:score"},
]


@contextmanager
def running(command: Sequence[str]) -> Iterator[httpx.Client]:
    """A client of a server on this machine, which is stopped afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    with client, TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, *address], stdout=log, stderr=log)
        try:
            while not _is_up(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
                time.sleep(0.2)
            yield client
        finally:
            server.kill()
            server.wait()


def _is_up(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def _route(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _chat(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}]}


def tokens_a_second(client: httpx.Client, bodies: Sequence[Body], clients: int) -> float:
    """Of all the requests together, with so many under way at once."""

    def ask(body: Body) -> int:
        answer = client.post(_route(body), json=body).raise_for_status().json()
        return answer["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(ask, bodies))
    return tokens / (time.perf_counter() - started)


def throughput(options: argparse.Namespace, ours: httpx.Client) -> None:
    """Greedy chats. No prompt comes twice, and transformers gets its best for each load."""
    greedy = {"temperature": 0, "max_tokens": options.tokens}
    stories = [greedy | _chat(f"Write a long story about a {each}.") for each in SUBJECTS]
    loads = {1: stories[2:4], options.clients: stories[4 : 4 + options.clients]}

    def measure(name: str, client: httpx.Client) -> dict[int, float]:
        model = {"model": "unsteered" if client is ours else options.model}
        tokens_a_second(client, [body | model | {"max_tokens": 4} for body in stories[:2]], 2)
        rates = {
            count: tokens_a_second(client, [body | model for body in bodies], count)
            for count, bodies in loads.items()
        }
        figures = ", ".join(f"{rate:.1f} with {count}" for count, rate in rates.items())
        print(f"  {name}: tokens a second, by clients: {figures}")
        return rates

    own = measure("valuetree serve", ours)
    theirs = []
    for flags in ["", BATCHING, *options.also_transformers]:
        with running(
            [*TRANSFORMERS, options.model, *_placement(options), *flags.split()]
        ) as client:
            theirs.append(measure(f"transformers serve {flags}".strip(), client))
    for count, rate in own.items():
        ratio = rate / max(rates[count] for rates in theirs)
        print(f"Unsteered, {count} client(s), over transformers serve: {ratio:.2f}")


def guided(options: argparse.Namespace, ours: httpx.Client) -> None:
    """The server and `Decoder` take turns on the same prompts, and the first turn warms them."""
    runtime = {"device": options.device, "dtype": options.dtype}
    decoder = Decoder(options.model, proxy=options.proxy, critic=options.critic, **runtime)
    ratios = []
    for turn, tokens in enumerate([2, options.tokens, options.tokens]):
        prompts = [f"The {each}" for each in Random(turn).sample(SUBJECTS, options.clients)]
        bodies = [{"model": "guided", "prompt": each, "max_tokens": tokens} for each in prompts]
        served = tokens_a_second(ours, bodies, options.clients)
        started = time.perf_counter()
        rows = decoder.decode(prompts, "guided", max_new_tokens=tokens, ban_eos=True, chat=False)
        decoded = sum(len(row["token_ids"]) for row in rows) / (time.perf_counter() - started)
        if turn:
            print(f"  tokens a second: {served:.1f} served, {decoded:.1f} decoded")
            ratios.append(served / decoded)
    print(f"guided, {options.clients} clients, over decode: {median(ratios):.2f}")


def _first_token_beside(method: str, probes: int, client: httpx.Client) -> float:
    """The median, over requests that arrive at random moments of the others' steps."""
    enough = threading.Event()
    begun = threading.Semaphore(0)

    def keep_asking(subject: str) -> None:
        body = {"model": method, "prompt": f"The {subject}", "max_tokens": 64, "stream": True}
        while not enough.is_set():
            with client.stream("POST", "/v1/completions", json=body) as response:
                begun.release()
                for _ in response.raise_for_status().iter_lines():
                    if enough.is_set():
                        break

    rng = Random(0)
    seconds = []
    with ThreadPoolExecutor(SEARCHES) as pool:
        others = pool.map(keep_asking, SUBJECTS[:SEARCHES])
        try:
            for _ in range(SEARCHES):
                begun.acquire(timeout=300)
            for subject in rng.sample(SUBJECTS, probes):
                time.sleep(rng.uniform(0.1, 0.6))
                body = {"model": "sample", "prompt": f"A {subject}", "max_tokens": 2}
                started = time.perf_counter()
                with client.stream(
                    "POST", "/v1/completions", json=body | {"stream": True}
                ) as reply:
                    next(reply.raise_for_status().iter_lines())
                    seconds.append(time.perf_counter() - started)
        finally:
            enough.set()
        list(others)
    return median(seconds)


def first_token(options: argparse.Namespace, ours: httpx.Client) -> None:
    """How much eight searches delay a plain request."""
    plain, searching = (
        _first_token_beside(each, options.probes, ours) for each in ("sample", "mcts")
    )
    print(f"  seconds to a first token: {plain:.3f} beside sample, {searching:.3f} beside mcts")
    print(f"First token beside mcts, over beside sample: {searching / plain:.2f}")


def _mixed_request(client: httpx.Client, number: int) -> str:
    """Send one, and say how it ended. One in twenty is bad, and one in twenty is dropped."""
    rng = Random(number)
    subject = rng.choice(SUBJECTS)
    body = {"prompt": subject, "max_tokens": rng.randint(1, 2), "stream": rng.random() < 0.5}
    if number % 20 == 0:
        body |= rng.choice(BAD)
    elif number % 20 == 1:
        body |= {"model": rng.choice(["guided", "sample"]), "max_tokens": 64, "stream": True}
    elif number % 20 == 2:
        body = {"max_tokens": 2} | _chat(subject)
    else:
        body |= rng.choice(GOOD)
    with client.stream("POST", _route(body), json=body) as response:
        if number % 20 == 1 and response.is_success:
            return "dropped"
        failed_midway = b'"server_error"' in response.read()
        return "500" if failed_midway else str(response.status_code)


def _resident_mb(client: httpx.Client) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    [family] = [each for each in families if each.name == "process_resident_memory_bytes"]
    return family.samples[0].value / 2**20


def endurance(options: argparse.Namespace, ours: httpx.Client) -> None:
    """Many small requests of every kind. The server's memory is read after each quarter."""
    endings: Counter[str] = Counter()
    memory = []
    quarter = options.requests // 4
    with ThreadPoolExecutor(2 * options.clients) as pool:
        for start in range(0, 4 * quarter, quarter):
            endings.update(pool.map(partial(_mixed_request, ours), range(start, start + quarter)))
            memory.append(_resident_mb(ours))
    print(f"  endings: {dict(sorted(endings.items()))}; MB: {[round(each) for each in memory]}")
    failures = sum(count for ending, count in endings.items() if ending.startswith("5"))
    print(f"5xx in {4 * quarter} requests: {failures} (0)")
    print(f"Memory at the end, over that after {quarter}: {memory[-1] / memory[0]:.3f} (1.0)")


def _placement(options: argparse.Namespace) -> list[str]:
    return ["--device", options.device, "--dtype", options.dtype]


def _any_critic(options: argparse.Namespace, folder: Path) -> str:
    """A critic of one step costs as much to run as a good one."""
    (folder / "reward.py").write_text(
        "def length(completions, **columns):\n    return [len(each) for each in completions]\n"
    )
    (folder / "prompts.txt").write_text("\n".join(SUBJECTS))
    small = (
        "--steps 1 --episodes_per_step 4 --calibration_episodes 8 --max_new_tokens 4 --chat false"
    )
    inputs = ["--prompts", f"{folder}/prompts.txt", "--reward", f"{folder}/reward.py:length"]
    command = [*VALUETREE, "fit-critic", "--model", options.model, *inputs, *small.split()]
    command += [*_placement(options), "--output_dir", f"{folder}/critic"]
    subprocess.run(command, check=True, env=os.environ | {"WANDB_MODE": "disabled"})
    return f"{folder}/critic"


def main() -> None:
    """Run the chosen parts against one server of ours."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--proxy", metavar="RUN", help="It must share the model's tokenizer.")
    parser.add_argument("--critic", metavar="RUN", help="Without either, one is fitted here.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=24, help="The length of a timed completion.")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--probes", type=int, default=11, help="How many first tokens to time.")
    parser.add_argument("--requests", type=int, default=2000)
    text = "More flags to try transformers serve with, as in --also_transformers=--compile."
    parser.add_argument("--also_transformers", action="append", default=[], help=text)
    options = parser.parse_args()

    functions: list[Callable[[argparse.Namespace, httpx.Client], None]]
    functions = [throughput, guided, first_token, endurance]
    with TemporaryDirectory() as folder:
        if not options.proxy and not options.critic and set(options.parts) != {"throughput"}:
            options.critic = _any_critic(options, Path(folder))
        command = [*VALUETREE, "serve", "--model", options.model, "--ban_eos", *_placement(options)]
        command += ["--proxy", options.proxy] if options.proxy else []
        command += ["--critic", options.critic] if options.critic else []
        with running(command) as ours:
            for name, function in zip(PARTS, functions, strict=True):
                if name in options.parts:
                    started = time.perf_counter()
                    function(options, ours)
                    print(f"  ({name} took {time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
