"""The real llama-server and the real vLLM, each with distilgpt2, on free ports of 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import urllib3

import valuetree
from tests.servers.gguf_file import convert
from tests.servers.places import LLAMA, ROOT, VLLM
from tests.support import tiny

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "The movie was",
    "After a long and tiring walk through the old town, past the harbour and the market, we found",
    "I think that",
    "The committee met on Tuesday to discuss the budget for the coming year, and its chair said",
]
ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# Otherwise vLLM reports its use, and contacts a public address to learn its own.
ON_THIS_MACHINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@contextmanager
def started(command, log, environment=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | dict(environment),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while not is_up(url):
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, f"it never started: see {log}"
            time.sleep(0.5)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With vLLM's engine, which is its child.
        process.wait()


def is_up(url):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200
    return False


@pytest.fixture(scope="session")
def proxy(tmp_path_factory):
    """A short training, at a rate high enough to change which tokens are likeliest."""
    settings = tiny.QUICK | {"learning_rate": 3e-3, "max_new_tokens": 6}
    folder = tmp_path_factory.mktemp("proxy")
    return valuetree.train_ppo(MODEL, PROMPTS, tiny.vowels, folder, **settings)


@pytest.fixture(scope="session")
def local(proxy):
    return valuetree.Decoder(MODEL, proxy=proxy)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = convert(MODEL, folder / "model.gguf")
    command = [LLAMA / "bin/llama-server", "--model", model, "--ctx-size", 1024, "--parallel", 4]
    command += ["--threads", 1, "--no-webui", "--metrics"]
    with started(command, folder / "log.txt") as url:
        yield url


@pytest.fixture(scope="session")
def vllm(proxy, tmp_path_factory):
    """Its cache and its passes are so small that it must preempt, and must split prompts."""
    options = {
        "dtype": "float32",
        "max-model-len": 96,
        "max-num-seqs": 4,
        "max-num-batched-tokens": 16,
        "block-size": 32,
        "num-gpu-blocks-override": 5,
        "kv-cache-memory-bytes": 2**26,
        "max-logprobs": 64,
        "compilation-config": json.dumps({"custom_ops": ["none"]}),
        "worker-cls": "tests.servers.cpu_worker.StandInWorker",
        "logits-processors": "valuetree.vllm:Guided",
        "additional-config": json.dumps({"proxy": str(proxy), "steer": False}),
    }
    command = [VLLM / "bin/vllm", "serve", MODEL, "--enforce-eager"]
    command += [part for name, value in options.items() for part in (f"--{name}", value)]
    environment = ON_A_CPU | ON_THIS_MACHINE | {"PYTHONPATH": str(ROOT)}
    with started(command, tmp_path_factory.mktemp("vllm") / "log.txt", environment) as url:
        yield url
