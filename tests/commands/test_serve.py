import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.serving import serving
from valuetree.commands import serve
from valuetree.config.layers import load_config
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.mcts import Mcts

SLOW = """
import time
from valuetree import Method

class Slow(Method):
    def decode(self, node, search):
        while not node.done:
            yield from search.options(node, 1)
            time.sleep(0.1)
            node = node.child(3)
            search.decide(node)
        return node
"""


def test_it_takes_a_configs_decode_section_under_its_own_and_the_flags(assets, run, tmp_path):
    decode = f"model: {assets.llama}, proxy: {run}, method: guided, strength: 2, proxy_strength: 3"
    text = f"port: 1\ndecode: {{{decode}, prompts: a.txt, samples: 4}}\nserve: {{branching: 5}}"
    (tmp_path / "tuned.yaml").write_text(text)
    config = load_config(str(tmp_path / "tuned.yaml"))
    settings, decoding = serve.check(config, {})
    assert decoding.method == Guided(strength=2, branching=5)
    assert (settings.host, settings.port, decoding.generation.proxy_strength) == ("127.0.0.1", 1, 3)
    assert serve.check(config, {"strength": "7"})[1].method.strength == 7
    assert serve.check(config, {"method": "mcts"})[1].method == Mcts(branching=5)


def test_a_presets_settings_for_other_commands_are_left_out(run):
    settings, _ = serve.check(load_config("demo"), {"checkpoint": str(run)})
    assert settings.models.model is None


def test_mistakes_are_refused_before_anything_loads(cli, assets, monkeypatch):
    start = ["serve", "--model", assets.gpt2]
    assert "--checkpoint DIR or --model" in cli.fails("serve")
    assert "needs a critic" in cli.fails(*start, "--method", "guided")
    assert "ignores --strength" in cli.fails(*start, "--strength", 1)
    assert "unknown setting seed" in cli.fails(*start, "--seed", 1)
    assert "empty" in cli.fails(*start, "--api_key", "")
    with serve.bound_socket("127.0.0.1", 0) as taken:
        taken.listen()
        assert "--port" in cli.fails(*start, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve]" in cli.fails(*start)


@pytest.mark.parametrize("asked", [False, True])
def test_prompts_are_logged_only_if_asked(assets, caplog, asked):
    caplog.set_level("DEBUG", "valuetree")
    with serving(model=assets.gpt2, log_prompts=asked) as served:
        served.ask(prompt="my secret", max_tokens=1)
    assert ("my secret" in caplog.text) == asked


def test_sigterm_finishes_the_request_in_hand(assets, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    flags = ["--model", assets.gpt2, "--method", f"{tmp_path}/slow.py:Slow", "--port", "0"]
    command = [sys.executable, "-m", "valuetree", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "serving at" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = {"model": "Slow", "prompt": "a", "max_tokens": 8, "stream": True}
            with httpx.stream("POST", f"{url}/completions", json=body, timeout=60) as response:
                lines = filter(None, response.iter_lines())
                next(lines)
                server.send_signal(signal.SIGTERM)
                *_, last, done = lines
            assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
            assert server.wait(60) == 0
            # Triton, where it is installed, reports leaks of its own when Python exits.
            assert server.stderr.read().partition("nanobind: leaked")[0] == ""
        finally:
            server.kill()
