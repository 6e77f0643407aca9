"""Processes of their own, forked from one that has done the slow imports."""

import multiprocessing
import os
import socket

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "valuetree.cli",
        "valuetree.plan",
        "valuetree.rewards.classifier",
        "valuetree.train.loop",
        "peft.tuners.lora.bnb",  # It takes seconds, where bitsandbytes is installed.
        "transformers.models.bert.modeling_bert",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)


def _call(function, arguments, environment, log):
    os.environ.update(environment)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    function(*arguments)


def start(function, *arguments, log=None, **environment):
    """`log` is a file for its standard error. It ends with the tests, if not before."""
    given = function, arguments, environment, log
    process = _CONTEXT.Process(target=_call, args=given, daemon=True)
    process.start()
    return process


def status(process):
    """Wait for its end."""
    process.join(300)
    process.kill()
    return process.exitcode


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(function, *arguments, logs, **environment):
    """Run it in two processes that are joined as a launcher would. Gives each status and log."""
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    environment |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    paths = {rank: logs / f"rank-{rank}.log" for rank in "01"}
    ranks = {
        path: start(function, *arguments, log=path, RANK=rank, LOCAL_RANK=rank, **environment)
        for rank, path in paths.items()
    }
    return [(status(process), path.read_text()) for path, process in ranks.items()]
