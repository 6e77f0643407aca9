"""Stand-in kernels, with which vLLM's CUDA wheel runs a GPT-2 on a CPU.

vLLM imports this for `--worker-cls tests.servers.cpu_worker.StandInWorker`, in its own
environment. Its scheduler, model runner, sampler and server stay its own.
"""

from math import inf

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


def write_cache(keys, values, key_pages, value_pages, places, *unused, **scales):
    """Pages are [page, head, place in the page, width]. A negative place is padding."""
    for token, place in enumerate(places.tolist()):
        if place >= 0:
            page, offset = divmod(place, key_pages.shape[2])
            key_pages[page, :, offset] = keys[token]
            value_pages[page, :, offset] = values[token]


def paged_attention(**call):
    """Causal attention, a token at a time, for models with a key head for each query head."""
    assert call["causal"] and not call["softcap"] and call["alibi_slopes"] is None
    page_size = call["key_cache"].shape[2]
    bounds = call["query_start_loc"].tolist()
    for text, total in enumerate(call["seq_lens"].tolist()):
        positions = torch.arange(total)
        places = call["block_table"][text, positions // page_size].long(), positions % page_size
        keys = call["key_cache"][places[0], :, places[1]]
        values = call["value_cache"][places[0], :, places[1]]
        for token in range(bounds[text], bounds[text + 1]):
            seen = total - (bounds[text + 1] - token) + 1
            scores = torch.einsum("hw,phw->hp", call["query"][token], keys[:seen]) * call["scale"]
            call["output"][token] = torch.einsum("hp,phw->hw", scores.softmax(1), values[:seen])


def keep_likeliest(logits, counts, masses):
    """Top-k and then top-p, in place, each with a setting for every row."""
    for number, row in enumerate(logits):
        ordered, tokens = row.sort(descending=True)
        if counts is not None:
            ordered[int(counts[number]) :] = -inf
        if masses is not None:
            chances = ordered.softmax(0)
            ordered[chances.cumsum(0) - chances >= masses[number]] = -inf
        row[tokens] = ordered


def nothing(*arguments, **options):
    """For the operators that only plan or place the real kernels' work."""


_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = paged_attention
_cpu_ops.cpu_topk_topp_exact = keep_likeliest
_cpu_ops.cpu_attn_get_scheduler_metadata = nothing
torch.ops._C.init_cpu_memory_env = nothing
torch.ops._C.gelu_new = nothing  # GPT-2 looks it up, but with custom_ops off it never calls it.

StandInWorker = CPUWorker
