"""`valuetree.vllm:Guided` in the real vLLM."""

import re
from concurrent.futures import ThreadPoolExecutor

import transformers
import urllib3

from tests.servers.conftest import MODEL, PROMPTS


def complete(url, prompt, length, **asked):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": length, "temperature": 0}
    body |= {"return_token_ids": True, "vllm_xargs": asked}
    return urllib3.request("POST", f"{url}/v1/completions", json=body, timeout=600)


def greedy(prompt, length, processors):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    inputs = transformers.AutoTokenizer.from_pretrained(MODEL)(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=length, logits_processor=processors)
    return output[0, inputs.input_ids.shape[1] :].tolist()


def test_it_gives_the_logits_processors_tokens_through_preemption(vllm, local):
    prompts = [PROMPTS[1], PROMPTS[3], f"Then, {PROMPTS[1]}", f"As planned, {PROMPTS[3]}"]
    settings = [{}, {"strength": 30, "branching": 10}, {"strength": 0, "proxy_strength": 3}, None]
    length = 24

    def ask(prompt, own):
        asked = {} if own is None else own | {"steer": 1}
        return complete(vllm, prompt, length, **asked).json()["choices"][0]["token_ids"]

    with ThreadPoolExecutor(len(prompts)) as threads:
        found = list(threads.map(ask, prompts, settings))
    for prompt, own, tokens in zip(prompts, settings, found, strict=True):
        plain = greedy(prompt, length, [])
        if own is None:
            assert tokens == plain
        else:
            assert tokens == greedy(prompt, length, [local.logits_processor(**own)]) != plain
    metrics = urllib3.request("GET", f"{vllm}/metrics").data.decode()
    assert float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", metrics, re.M)[1]) > 0


def test_bad_settings_never_stop_the_server(vllm):
    for asked in ({"strength": "much"}, {"strength": 1e300}, {"branching": 0}):
        assert complete(vllm, "We", 2, steer=1, **asked).status == 400
    [ended] = complete(vllm, "We", 9, steer=1, mix="1,2,3").json()["choices"]  # It has one part.
    assert (ended["text"], ended["finish_reason"]) == ("", "stop")
    assert complete(vllm, "We", 2, steer=1).status == 200
