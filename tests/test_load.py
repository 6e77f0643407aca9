"""Loading what a decoding needs."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import valuetree
from tests.support import tiny
from valuetree.storage.checkpoints import open_checkpoint


def test_a_decoder_outlives_its_checkpoint(run, tmp_path):
    decoder = valuetree.Decoder(shutil.copytree(run, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert decoder.decode(["a"], "mcts", kl_term=True) == valuetree.Decoder(run).decode(
        ["a"], "mcts", kl_term=True
    )


def test_another_runs_critic_brings_its_own_scale(assets, tmp_path):
    settings = tiny.QUICK | {"max_new_tokens": 1, "ban_eos": True, "calibration_episodes": 32}
    policy = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path / "a", **settings)
    critic = valuetree.fit_critic(
        assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path / "b", steps=1, max_new_tokens=30
    )
    decoder = valuetree.Decoder(policy, critic=critic, reward=tiny.vowels)
    [row] = decoder.decode(["a"], "mcts", terminal_reward=True, trees=1)
    child, ours = row["trees"][0]["children"][0], open_checkpoint(critic).manifest
    assert ours.reward_mean > open_checkpoint(policy).manifest.reward_mean + 1
    expected = (tiny.vowels([child["text"]])[0] - ours.reward_mean) / ours.reward_std
    assert child["value"] == pytest.approx(expected, abs=1e-4)


def test_valuing_a_text_loads_no_policy(run, assets, tmp_path):
    model = shutil.copytree(assets.llama, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"")
    expected = valuetree.Decoder(run).values(["we"], [" saw"])
    decoder = valuetree.Decoder(model, critic=run)
    assert decoder.values(["we"], [" saw"]) == expected
    with pytest.raises(valuetree.ValuetreeError, match="cannot load"):
        decoder.generate(["we"])


def test_threads_that_share_a_decoder_each_get_their_own_text(run):
    calls = [(prompt, method) for prompt in tiny.PROMPTS for method in ("greedy", "guided", "mcts")]
    alone = valuetree.Decoder(run)
    expected = [alone.generate([prompt], method) for prompt, method in calls]
    shared = valuetree.Decoder(run)
    with ThreadPoolExecutor(4) as threads:
        assert (
            list(threads.map(lambda call: shared.generate([call[0]], call[1]), calls)) == expected
        )


def test_a_critic_steers_a_model_whose_vocabulary_is_padded(run, tmp_path):
    model = tiny.save(tiny.language_model("llama", vocab_size=tiny.VOCABULARY + 30), tmp_path)
    decoder = valuetree.Decoder(model, critic=run)
    for method in ("guided", "best-of-n"):
        rows = decoder.decode(tiny.PROMPTS, method)
        assert max(token for row in rows for token in row["token_ids"]) < tiny.VOCABULARY
    scores = decoder.logits_processor()(torch.tensor([[4, 5]]), torch.arange(64.0)[None])
    assert scores.argmax() < tiny.VOCABULARY


def test_texts_are_ranked_by_normalised_parts_and_no_score_comes_last(assets):
    def large(completions):
        return [1000.0 * text.count("b") for text in completions]

    def vowels_or_none(completions):
        return [-count or None for count in tiny.vowels(completions)]

    settings = {"guide": "reward", "candidates": 30, "max_new_tokens": 6, "ban_eos": True}

    def best(reward):
        decoder = valuetree.Decoder(assets.gpt2, reward=reward)
        return decoder.generate(tiny.PROMPTS, "best-of-n", **settings)

    assert tiny.vowels(best({tiny.vowels: 1, large: 0.01})) == tiny.vowels(best(tiny.vowels))
    assert set(tiny.vowels(best(vowels_or_none))) == {1}


def with_tokenizer(folder, change):
    """A tiny model whose tokenizer.json has been edited."""
    tiny.save(tiny.language_model("llama", vocab_size=tiny.VOCABULARY + 1), folder)
    (folder / "tokenizer.json").write_text(change((folder / "tokenizer.json").read_text()))
    return folder


def test_a_proxy_may_lack_a_token_until_a_prompt_holds_it(run, tmp_path):
    folder = with_tokenizer(tmp_path, str)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.save_pretrained(folder)
    decoder = valuetree.Decoder(folder, proxy=run)
    rows = decoder.decode(tiny.PROMPTS, "guided", samples=4)
    assert max(token for row in rows for token in row["token_ids"]) < tiny.VOCABULARY
    with pytest.raises(valuetree.ValuetreeError, match=r"prompt 1 holds the token <\|pad\|>"):
        decoder.generate(["a", "a<|pad|>"])


def test_a_proxy_that_reads_ordinary_text_otherwise_is_refused_by_the_token(run, tmp_path):
    folder = with_tokenizer(tmp_path, lambda text: text.replace('"q"', '"Q"'))
    with pytest.raises(valuetree.ValuetreeError, match=r"different tokenizer.* is Q"):
        valuetree.Decoder(folder, proxy=run)
