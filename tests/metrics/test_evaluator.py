import json
import random

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import valuetree
from tests.support import tiny
from valuetree.data.degeneracy import is_degenerate
from valuetree.metrics.diversity import distinct, div
from valuetree.metrics.evaluator import Evaluator
from valuetree.metrics.intervals import mean_with_interval, paired_difference
from valuetree.metrics.settings import Scoring
from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Part, WeightedSum
from valuetree.storage.generations import read_generations

ROWS = [
    {"prompt": prompt, "completion": " " + other}
    for prompt, other in zip(tiny.PROMPTS, tiny.PROMPTS[::-1], strict=True)
]


def test_diversity_by_hand():
    assert distinct(["a b a b", "a b c"], 2) == pytest.approx(3 / 7)  # ab, ba, bc over seven words
    assert div(["a b a b a", "c d e f"]) == pytest.approx((2 + 3) / (4 + 3) * (2 + 2) / (3 + 2) * (2 + 1) / (2 + 1))
    assert distinct([""], 2) is div(["a b"]) is None


def test_div_matches_the_published_figures(public_data):
    rows = json.loads((public_data / "published/wikitext_contrastive_search.json").read_text())
    assert div([row["generated_result"]["0"] for row in rows]) == pytest.approx(0.8935, abs=0.001)
    assert div([row["reference_text"] for row in rows]) == pytest.approx(0.9298, abs=0.001)


def test_degenerate_text():
    assert all(map(is_degenerate, [" ", "end.\n\n\nNext", "I really enjoyed it. I really enjoyed it. I"]))
    assert not any(map(is_degenerate, ["Yes.", "One paragraph.\n\nAnd the next, and the last."]))


def test_intervals_resample_prompts_not_samples():
    values = [100.0 * (n % 2) for n in range(100)]
    mean, (low, high) = mean_with_interval(values, range(100))
    assert (mean, low, high) == pytest.approx((50, 40.2, 59.8), abs=1.3)
    copies = mean_with_interval([value for value in values for _ in range(9)], [n // 9 for n in range(900)])
    assert copies == (mean, [low, high])
    assert paired_difference([value + 1 for value in values], range(100), values, range(100)) == {
        "difference": 1,
        "interval": [1, 1],
    }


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
    model, tokenizer = AutoModel.from_pretrained(assets.classifier), AutoTokenizer.from_pretrained(assets.classifier)
    cosines = [
        torch.cosine_similarity(
            *(model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in row.values())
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


def test_a_judge_can_be_kept_to_each_prompts_first_samples_and_reads_no_text_twice(monkeypatch, tmp_path):
    class Judge:
        name, fingerprint, signature = "judge", "", ""

        def __call__(self, samples):
            seen.extend(sample.completion for sample in samples)
            return [Score(0.0, "yes" in sample.completion) for sample in samples]

    seen, texts = [], {"a": ["yes", "no", "no!"], "b": ["yes!", "yes?", "no?"]}
    rows = [{"prompt": prompt, "completion": own[n]} for n in range(3) for prompt, own in texts.items()]
    monkeypatch.setattr("valuetree.metrics.evaluator.load_reward", lambda *_: WeightedSum([Part(Judge(), 1)]))
    evaluator = Evaluator(Scoring(metrics=["goal_rate"], judge_samples=2))
    for path in (tmp_path / "one.jsonl", tmp_path / "other.jsonl"):
        path.write_text("\n".join(map(json.dumps, rows)))
        summary = evaluator.evaluate(read_generations(path), judge="judge").summary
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


def test_stock_phrases_count_prompts_not_samples_and_need_a_hundred():
    rows = [{"prompt": str(n), "completion": f"word {n} of text {n}"} for n in range(150)]
    for n in range(3):
        rows[n]["completion"] += [" a great place", " A Great place to be", " a great\nplace"][n]
    rows += [{"prompt": "149", "completion": "only here, often"}] * 48 + [
        {"prompt": n, "completion": "in two prompts"} for n in "56"
    ]
    assert valuetree.evaluate(rows, metrics=["dist_2"])["stock_phrases"] == pytest.approx(100 * 3 / 200)
    assert "stock_phrases" not in valuetree.evaluate(rows[:99], metrics=["dist_2"])
