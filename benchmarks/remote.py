"""What steering costs over a server: `guided` under a proxy, over the server's own sampling.

It needs a llama-server that has a slot for each prompt:

    python -m tests.servers.gguf_file openai-community/gpt2-large gpt2-large.gguf
    .servers/llama/bin/llama-server --model gpt2-large.gguf --parallel 16 --ctx-size 4096
    python benchmarks/remote.py --server http://127.0.0.1:8080 --proxy runs/proxy
"""

import argparse
import time
from functools import partial
from statistics import median

import transformers
import urllib3

from valuetree import Decoder
from valuetree.data.prompts import read_prompts
from valuetree.runtime.settings import PromptSelection
from valuetree.storage.checkpoints import open_checkpoint


def unsteered(server: str, prompts: list[list[int]], length: int) -> None:
    """The server at its best: all prompts in one request, and nothing of ours in between."""
    body = {"prompt": prompts, "n_predict": length, "ignore_eos": True, "top_k": 50}
    response = urllib3.request("POST", f"{server}/completion", json=body, timeout=600)
    assert response.status == 200, response.data


def steered(decoder: Decoder, prompts: list[str], length: int) -> None:
    """A request for each token."""
    decoder.generate(prompts, "guided", max_new_tokens=length, ban_eos=True)


def main() -> None:
    """The two take turns, each on prompts that the server has not seen."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--server", required=True, help="A llama-server's URL, without /v1.")
    parser.add_argument("--proxy", required=True, help="A run with the model's tokenizer.")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max_new_tokens", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    count = options.prompts
    selection = PromptSelection(limit=2 * count * (options.repeats + 1))
    texts = [prompt.text for prompt in read_prompts("demo:train/negative", selection)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(open_checkpoint(options.proxy).tokenizer)
    decoder = Decoder(server=options.server, proxy=options.proxy, concurrency=count)
    seconds: dict[str, list[float]] = {"unsteered": [], "steered": []}
    for repeat in range(options.repeats + 1):
        own = texts[2 * count * repeat :]
        works = {
            "unsteered": partial(unsteered, options.server, tokenizer(own[:count]).input_ids),
            "steered": partial(steered, decoder, own[count : 2 * count]),
        }
        for name, work in works.items():
            started = time.perf_counter()
            work(options.max_new_tokens if repeat else 2)  # The first round only warms up.
            if repeat:
                seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(f"{name:<10} {median(times):6.2f} s ({min(times):.2f} to {max(times):.2f})")
    ratio = median(seconds["steered"]) / median(seconds["unsteered"])
    print(f"steered over unsteered: {ratio:.2f}")


if __name__ == "__main__":
    main()
