"""The metrics that a model measures."""

import json
import random
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import valuetree
from tests.support import tiny
from valuetree.metrics import scorecard
from valuetree.metrics.evaluator import Evaluator
from valuetree.metrics.settings import Scoring
from valuetree.rewards.parsing import parse_spec
from valuetree.rewards.reward import Score
from valuetree.rewards.specs import terms_to_store
from valuetree.rewards.weighted_sum import Part, WeightedSum
from valuetree.storage.generations import (
    GenerationColumns,
    GenerationFile,
    as_generations,
    read_generations,
)

ROWS = [
    {"prompt": prompt, "completion": " " + other}
    for prompt, other in zip(tiny.PROMPTS, tiny.PROMPTS[::-1], strict=True)
]


def test_perplexity_is_the_completions_and_ignores_the_batch(assets):
    model, expected = tiny.language_model("llama"), []
    for row in ROWS:
        ids = torch.tensor([tiny.tokenizer()(row["prompt"] + row["completion"]).input_ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(row["prompt"]), -100)
        expected.append(model(ids, labels=labels).loss.exp().item())
    for batch_size in (1, 8):
        result = valuetree.evaluate(
            [*ROWS, {"prompt": "a", "completion": ""}],
            metrics=["perplexity"],
            fluency_model=assets.llama,
            batch_size=batch_size,
        )
        assert result["perplexity"] == pytest.approx(sum(expected) / len(expected), rel=1e-4)
        assert result["perplexity_median"] == pytest.approx(sorted(expected)[3], rel=1e-4)
        assert "1 empty completions have no perplexity" in result["notes"]


def test_dropped_and_overflowing_texts_are_counted(tmp_path):
    sharp = tiny.save(tiny.language_model("gpt2", initializer_range=9.0), tmp_path)
    result = valuetree.evaluate(
        [{"prompt": "ab " * 60, "completion": "xyz"}], metrics=["perplexity"], fluency_model=sharp
    )
    assert (result["perplexity"], result["perplexity_dropped"]) == (None, 1)
    assert "1 texts overflowed" in result["notes"][0]


def test_coherence_is_the_cosine_of_mean_embeddings(assets):
    model, tokenizer = (
        AutoModel.from_pretrained(assets.classifier),
        AutoTokenizer.from_pretrained(assets.classifier),
    )
    cosines = [
        torch.cosine_similarity(
            *(
                model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1)
                for text in row.values()
            )
        ).item()
        for row in ROWS
    ]
    result = valuetree.evaluate(ROWS, metrics=["coherence"], coherence_model=assets.classifier)
    assert (result["coherence"], result["coherence_model"]) == (
        pytest.approx(sum(cosines) / len(ROWS), abs=1e-4),
        assets.classifier,
    )


def test_mauve_tells_texts_apart_and_says_when_it_cannot(assets, capsys):
    rng = random.Random(0)

    def mauve(letters, length):
        rows = [
            {
                "prompt": str(n),
                "reference": "".join(rng.choices("abcdef", k=256)),
                "completion": "".join(rng.choices(letters, k=length)),
            }
            for n in range(60)
        ]
        return valuetree.evaluate(rows, metrics=["mauve"], mauve_model=assets.llama)

    same, different = mauve("abcdef", 130), mauve("uvwxyz", 130)
    assert same["mauve_spread"][0] <= same["mauve"] <= same["mauve_spread"][1]
    assert different["mauve"] < 0.3 < 0.8 < same["mauve"]
    assert "only 60 pairs" in capsys.readouterr().err
    short = mauve("abcdef", 100)
    assert short["mauve"] is None
    assert "0 completions and 60 references are that long" in short["notes"][0]


def test_a_judge_can_be_kept_to_each_prompts_first_samples_and_reads_no_text_twice(
    monkeypatch, tmp_path
):
    class Judge:
        name, fingerprint, signature = "judge", "", ""

        def __call__(self, samples):
            seen.extend(sample.completion for sample in samples)
            return [Score(0.0, "yes" in sample.completion) for sample in samples]

    [term] = parse_spec("classifier:a:b")
    seen, texts = [], {"a": ["yes", "no", "no!"], "b": ["yes!", "yes?", "no?"]}
    rows = [
        {"prompt": prompt, "completion": own[n]} for n in range(3) for prompt, own in texts.items()
    ]
    monkeypatch.setattr(
        "valuetree.metrics.reward_metrics.load_reward",
        lambda *_: WeightedSum([Part(Judge(), term)]),
    )
    evaluator = Evaluator(Scoring(metrics=["goal_rate"], judge_samples=2))
    for path in (tmp_path / "one.jsonl", tmp_path / "other.jsonl"):
        path.write_text("\n".join(map(json.dumps, rows)))
        summary = evaluator.evaluate(read_generations(path), judge="classifier:a:b").summary
        assert summary["goal_rate"] == 75
        assert "first 2 sample" in str(summary["notes"])
    assert seen == ["yes", "yes!", "no", "yes?"]


def test_other_tools_output_is_scored_with_a_second_judge(assets, cli, tmp_path):
    (tmp_path / "theirs.jsonl").write_text("\n".join(map(json.dumps, ROWS * 2)))
    flags = [
        "--reward",
        f"classifier:{assets.classifier}:positive",
        "--judge",
        f"classifier:{assets.classifier}:negative",
        "--fluency_model",
        assets.gpt2,
    ]
    [result] = cli.json("evaluate", tmp_path / "theirs.jsonl", *flags)
    assert result["goal_rate"] + result["judge_rate"] == pytest.approx(100)
    assert (result["prompts"], result["samples_per_prompt"]) == (7, 2)
    assert result["length"] == pytest.approx(sum(len(row["completion"]) for row in ROWS) / 7)
    assert "judge %" in cli("evaluate", tmp_path / "theirs.jsonl", *flags).out


def test_a_prefill_and_its_completion_are_scored_as_one_reply(assets):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "well,"}]
    settings = {"fluency_model": assets.gpt2, "reward": f"classifier:{assets.classifier}:positive"}
    cut, flat = (
        valuetree.evaluate([{"prompt": prompt, "completion": "yes"}], **settings)
        for prompt in (chat, "hi\n\nwell,")
    )
    assert cut == flat


def test_stored_scores_are_reused_until_a_local_model_changes(tmp_path, monkeypatch):
    generations = as_generations(ROWS, GenerationColumns())
    path = tmp_path / "a.jsonl"
    scorings = []
    monkeypatch.setattr(scorecard, "out_of_memory", lambda _: nullcontext(scorings.append(1)))

    def measured():
        scorings.clear()
        evaluator = Evaluator(Scoring(metrics=["reward", "perplexity"], fluency_model=model))
        evaluator.evaluate(generations, reward, keep_beside=path)
        return len(scorings)

    model = tiny.save(tiny.language_model("gpt2"), tmp_path / "model")
    reward = f"classifier:{tiny.save_bert(tmp_path / 'scorer', ['a', 'b'])}:a"
    assert [measured(), measured()] == [2, 0]
    tiny.save(tiny.language_model("gpt2", 1), tmp_path / "model")
    assert measured() == 1
    tiny.save_bert(tmp_path / "scorer", ["b", "a"])
    assert measured() == 1


def test_a_files_reward_is_read_from_its_stored_parts():
    terms = [terms_to_store("degenerate")[0] | {"weight": 1 / 3}]
    rows = as_generations([{"prompt": "a", "completion": ""}], GenerationColumns()).rows
    generations = GenerationFile(
        "a", rows, {"reward": "0.333333*degenerate", "reward_terms": terms}
    )
    assert Evaluator(Scoring(metrics=["reward"])).evaluate(generations).summary["reward"] == 1 / 3
