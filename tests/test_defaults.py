"""What a decoding takes from its critic."""

import pytest

import valuetree
from tests.support import tiny
from valuetree.config.sweeps import plan_comparison


def spaces(completions):
    return [str(text).count(" ") for text in completions]


def test_a_model_with_a_runs_critic_inherits_its_chat_stop_texts_and_length(assets, tmp_path):
    trained = {"system": "be nice", "stop": ["e"], "max_new_tokens": 4}
    sizes = {"steps": 1, "episodes_per_step": 4, "calibration_episodes": 4}
    run = valuetree.fit_critic(assets.gpt2, tiny.PROMPTS, spaces, tmp_path, **trained, **sizes)
    found = valuetree.Decoder(assets.llama, critic=run).decode(tiny.PROMPTS, "guided", strength=0)
    plain = valuetree.Decoder(assets.llama, critic=run).decode(
        tiny.PROMPTS, "guided", strength=0, **trained
    )
    assert found == plain
    assert found[0]["prompt"][0] == {"role": "system", "content": "be nice"}


def test_the_kl_terms_price_comes_from_the_critic_and_follows_the_mix(assets, tmp_path, capsys):
    reward = {tiny.vowels: 2, spaces: 1}
    run = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, reward, tmp_path, gamma=0.5, **tiny.QUICK)
    refit = valuetree.fit_critic(run, tiny.PROMPTS, reward, steps=1, episodes_per_step=4)

    def charge(decoder, **settings):
        rows = (
            decoder.decode(["we"], "mcts", simulations=1, trees=1, kl_term=flag, **settings)
            for flag in (True, False)
        )
        charged, free = (row["trees"][0]["children"][0]["q"] for [row] in rows)
        return charged - free

    own = charge(valuetree.Decoder(run))
    assert "does not predict the KL" not in capsys.readouterr().err
    assert abs(own) > 5e-4
    assert charge(valuetree.Decoder(run), mix=[6, 1]) == pytest.approx(3 * own, abs=1e-4)
    beside = valuetree.Decoder(run, critic="refit")
    assert charge(beside) == pytest.approx(own, abs=1e-4)
    assert "does not predict the KL" in capsys.readouterr().err
    settings = {"trees": 1, "kl_term": True}
    assert beside.decode(["we"], "mcts", **settings) == valuetree.Decoder(refit).decode(
        ["we"], "mcts", **settings
    )


def test_a_shared_top_p_reaches_every_row_whose_method_has_it():
    rows = [{"method": "sample"}, {"method": "guided"}, {"method": "mcts"}]
    config = {"methods": rows, "top_p": 0.9, "checkpoint": "run", "prompts": "data"}
    entries = plan_comparison(config, {"output_dir": "out", "temperature": 0.7}).entries
    found = [
        (entry.decoding.method.top_p, entry.decoding.method.temperature) for entry in entries[:2]
    ]
    assert found == [(0.9, 0.7)] * 2


def test_a_plug_ins_field_keeps_a_name_that_a_setting_has_since_taken(run, cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import valuetree\n"
        "class Mine(valuetree.Method):\n"
        "    kl: int = 4\n"
        "    proxy: int = 4\n"
        "    def decode(self, node, search):\n"
        "        while not node.done:\n"
        "            yield from search.options(node, 1)\n"
        "            node = node.child(self.kl + self.proxy)\n"
        "        return node\n"
    )
    method = f"{tmp_path}/mine.py:Mine"
    assert valuetree.Decoder(run).generate(["a"], method, kl=1, proxy=2) == ["aaaaa"]
    decode = ["decode", "--checkpoint", run, "--prompt", "x", "--method", method]
    assert cli(*decode, "--kl", 3, "--proxy", 1).out == "xbbbbb\n"
