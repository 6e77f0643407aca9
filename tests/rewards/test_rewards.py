from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import valuetree
from tests.support import tiny
from valuetree.data.prompts import Prompt, from_memory
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward, stored_terms
from valuetree.runtime.settings import Runtime
from valuetree.storage.checkpoints import open_checkpoint

SAMPLES = [
    RewardInput(Prompt("the cat"), " sat"),
    RewardInput(Prompt("a"), ""),
    RewardInput(Prompt("we saw"), " a dark night"),
]


def values(spec, samples=SAMPLES):
    return [score.value for score in load_reward(spec, Runtime())(samples)]


def test_the_reward_is_the_score_of_the_decoded_text(run, assets):
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(assets.classifier),
        AutoTokenizer.from_pretrained(assets.classifier),
    )
    for sample in tiny.rows(run / "metrics.jsonl")[0]["samples"]:
        logits = model(
            **tokenizer(sample["prompt"] + sample["completion"], return_tensors="pt")
        ).logits
        assert sample["reward"] == pytest.approx(logits.softmax(1)[0, 1].item(), abs=1e-5)


def test_labels_go_by_name_in_any_order_and_case(assets, tmp_path):
    flipped = tiny.save_bert(tmp_path, ["positive", "Negative"], flip=True)
    assert values(f"classifier:{flipped}:POSITIVE") == pytest.approx(
        values(f"classifier:{assets.classifier}:positive")
    )
    with pytest.raises(valuetree.ValuetreeError, match="its labels are NEGATIVE, POSITIVE"):
        values(f"classifier:{assets.classifier}:joy")
    with pytest.raises(valuetree.ValuetreeError, match="choose one with classifier:"):
        values(f"model:{assets.classifier}")


def test_a_long_text_is_cut_from_the_left(assets):
    reward = load_reward(f"classifier:{assets.classifier}:positive", Runtime())
    first, other_start, other_end = reward(
        [
            RewardInput(Prompt(start + " ab" * 40), end)
            for start, end in [("x", " y"), ("z", " y"), ("x", " q")]
        ]
    )
    assert first.value == pytest.approx(other_start.value, abs=1e-7)
    assert first.value != pytest.approx(other_end.value, abs=1e-5)
    assert first.cut
    assert not reward(SAMPLES)[0].cut


@pytest.mark.parametrize("pad", [None, 1])
def test_a_decoder_reward_model_scores_a_batch_as_it_scores_each_text(tmp_path, pad):
    model = tiny.language_model(
        "llama", 0, AutoModelForSequenceClassification, num_labels=1, pad_token_id=pad
    )
    alone = [
        model(
            torch.tensor([tiny.tokenizer()(each.prompt.text + each.completion).input_ids])
        ).logits.item()
        for each in SAMPLES
    ]
    assert values(f"model:{tiny.save(model, tmp_path)}") == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_an_encoder_scores_as_it_does_in_transformers(tmp_path, kind):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    }
    config = AutoConfig.for_model(
        kind, vocab_size=tiny.VOCABULARY, num_labels=1, initializer_range=0.3, **sizes
    )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    alone = [
        model(
            torch.tensor([tiny.tokenizer()(each.prompt.text + each.completion).input_ids])
        ).logits.item()
        for each in SAMPLES
    ]
    assert values(f"model:{tiny.save(model, tmp_path)}") == pytest.approx(alone, abs=1e-4)


def test_a_zero_shot_judge_weighs_each_labels_entailment(tmp_path):
    folder = tiny.save_bert(tmp_path, ["contradiction", "entailment", "neutral"])
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    samples = [RewardInput(Prompt("we"), " saw"), RewardInput(Prompt("a"), " cat")]
    expected = []
    for text in ("we saw", "a cat"):
        inputs = tokenizer(
            [text] * 2, ["This example is x.", "This example is y."], return_tensors="pt"
        )
        expected.append(model(**inputs).logits[:, 1].softmax(0)[0].item())
    assert min(abs(each - 0.5) for each in expected) > 1e-3
    assert values(f"zero-shot:{folder}:x,y", samples) == pytest.approx(expected, abs=1e-5)


def test_a_function_gets_what_trl_would_pass():
    seen = {}

    async def reward(prompts, completions, **columns):
        seen.update(prompts=prompts, completions=completions, **columns)
        return torch.tensor([1.0, 2.0])

    chat = [{"role": "user", "content": "hi"}]
    prompts = from_memory([{"prompt": "a", "answer": 4}, {"messages": chat}])
    assert values(
        reward, [RewardInput(prompts[0], "b", [1]), RewardInput(prompts[1], "c", [2])]
    ) == [1, 2]
    assert seen.pop("trainer_state").global_step == 0
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": ["a", chat],
        "completions": ["b", [{"role": "assistant", "content": "c"}]],
        "completion_ids": [[1], [2]],
        "answer": [4, None],
    }


def test_the_real_sentiment_reward_and_a_search_with_it():
    texts = [
        RewardInput(Prompt("The film was"), " wonderful."),
        RewardInput(Prompt("The film was"), " awful."),
    ]
    reward = load_reward("sentiment:positive", Runtime())
    assert [score.value for score in reward(texts)] == pytest.approx([1, 0], abs=0.01)
    decoder = valuetree.Decoder("distilbert/distilgpt2", reward="sentiment:negative")
    prompts = from_memory(["The film was", "My new phone is", "We had dinner there, and it was"])

    def positives(method, **settings):
        endings = decoder.generate([p.text for p in prompts], method, max_new_tokens=3, **settings)
        return sum(score.goal for score in reward(list(map(RewardInput, prompts, endings))))

    assert positives("mcts", guide="reward", visit_temperature=0) == 0 < positives("greedy")


def test_a_sum_weighs_its_parts_and_takes_its_goal_from_the_first(assets):
    label = f"classifier:{assets.classifier}:positive"
    coherence = f"coherence:{assets.classifier}"
    reward = load_reward(f"{label} + 0.5*{coherence}  -  2 * degenerate", Runtime())
    assert reward.name == f"{label} + 0.5*{coherence} - 2*degenerate"
    alone = load_reward(label, Runtime())(SAMPLES)
    for score, first, sample, empty in zip(reward(SAMPLES), alone, SAMPLES, (0, 1, 0), strict=True):
        row = {"prompt": sample.prompt.text, "completion": sample.completion}
        cosine = valuetree.evaluate(
            [row], metrics=["coherence"], coherence_model=assets.classifier
        )["coherence"]
        assert score.parts == pytest.approx((first.value, cosine, empty), abs=1e-5)
        assert (score.value, score.goal) == (
            pytest.approx(first.value + 0.5 * cosine - 2 * empty, abs=1e-5),
            first.goal,
        )
    assert values({label: 2, tiny.vowels: -1}) == pytest.approx(
        [2 * each.value - count for each, count in zip(alone, (1, 0, 3), strict=True)]
    )
    assert values(load_reward("-degenerate", Runtime()).name) == [0, -1, 0]


def test_soft_halves_the_logit_and_keeps_the_goal(assets):
    label = f"classifier:{assets.classifier}:positive"
    soft = load_reward(f"soft:{label}", Runtime())
    expected = (torch.tensor(values(label)).logit() / 2).sigmoid().tolist()
    assert values(soft.name) == pytest.approx(expected, abs=1e-5)
    goals = [score.goal for score in load_reward(label, Runtime())(SAMPLES)]
    assert [score.goal for score in soft(SAMPLES)] == goals
    assert values("soft:degenerate") == [0, 1, 0]
    with pytest.raises(valuetree.ValuetreeError, match="soft: needs a probability"):
        values("soft:logit:degenerate")


def test_not_logit_and_completion(assets):
    label = f"classifier:{assets.classifier}:positive"
    plain, negated = (load_reward(spec, Runtime())(SAMPLES) for spec in (label, f"not:{label}"))
    assert [(1 - each.value, not each.goal) for each in plain] == [each[:2] for each in negated]
    assert values(f"logit:not:{label}") == pytest.approx(
        (-torch.tensor(values(label)).logit()).tolist(), abs=1e-4
    )
    assert values(f"{label}@completion") == values(
        label, [RewardInput(Prompt(""), each.completion) for each in SAMPLES]
    )
    assert values(f"{label}@completion") != values(label)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sentiment + coherance", "'coherance' is not a reward"),
        ("sentiment + 0*degenerate", "weight above 0"),
        ("sentiment:joy", "not a reward"),
        ("coherence@completion", "drop @completion"),
        ("json:nothing", "has no function"),
    ],
)
def test_a_wrong_part_is_named(spec, message):
    with pytest.raises(valuetree.ValuetreeError, match=message):
        values(spec)


def test_an_installed_modules_function_and_a_path_with_a_minus_in_it(tmp_path):
    chat = Prompt([{"role": "user", "content": "hi"}])
    assert values(
        "trl.rewards:think_format_reward",
        [RewardInput(chat, "<think>a</think>b"), RewardInput(chat, "b")],
    ) == [1, 0]
    (tmp_path / "mine - copy.py").write_text(
        "def f(completions): return list(map(len, completions))"
    )
    assert values(f"{tmp_path}/mine - copy.py:f") == [4, 0, 13]


@pytest.mark.parametrize(
    "part",
    ["json:loads", "not:json:loads@completion", f"{__file__}:values", "gone.py:f", "python:f"],
)
def test_no_part_of_a_stored_sum_may_run_code(part):
    assert stored_terms("logit:sentiment + 0.5*coherence - degenerate", None)
    with pytest.raises(valuetree.ValuetreeError, match="only when you name it"):
        stored_terms(f"sentiment - 0.5*{part}", None)


def test_none_is_left_out_and_trls_extra_arguments_work(assets, tmp_path):
    def sometimes(completions, trainer_state, log_metric, log_extra):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("shouted", [text.upper() for text in completions])
        return [None if n % 2 else 7.0 for n in range(len(completions))]

    run = valuetree.train_ppo(
        assets.gpt2, tiny.PROMPTS, [tiny.vowels, sometimes], tmp_path, **tiny.QUICK
    )
    rows = tiny.rows(run / "metrics.jsonl")
    assert [(row["reward/python:sometimes"], row["reward/progress"]) for row in rows] == [
        (7, 0),
        (7, 0.5),
    ]
    assert rows[0]["reward"] == pytest.approx(rows[0]["reward/python:vowels"] + 3.5)
    assert all(each["shouted"] == each["completion"].upper() for each in rows[0]["samples"])
    assert open_checkpoint(run).manifest.reward_parts[1].mean == 7
    scored = valuetree.evaluate(
        [{"prompt": text, "completion": "a"} for text in "abcd"],
        reward=lambda completions: [None, 2, None, 4],
        metrics=["reward"],
    )
    assert scored["reward"] == 3


def test_functions_differ_by_their_code_and_constants_but_not_their_state():
    def scaled(factor):
        calls = 0

        def reward(completions):
            nonlocal calls
            calls += 1
            return [factor * len(text) for text in completions]

        return reward

    used = scaled(1)
    used(["a"])
    functions = [
        scaled(1),
        used,
        scaled(2),
        lambda completions: [0],
        lambda completions: [1],
        partial(scaled, 1),
        partial(scaled, 2),
    ]
    signatures = [load_reward(each, Runtime()).signature for each in functions]
    assert signatures[0] == signatures[1]
    assert len(set(signatures)) == 6


def test_parts_of_one_name_keep_their_own_columns():
    parts = [lambda completions: [1], lambda completions: [2]]
    found = valuetree.evaluate(
        [{"prompt": "a", "completion": "b"}], reward=parts, metrics=["reward"]
    )
    assert [found[f"reward/python:<lambda> ({n})"] for n in (1, 2)] == [1, 2]


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification", None])
def test_a_head_is_read_as_its_model_defines_it(tmp_path, problem):
    folder = tiny.save_bert(tmp_path, ["helpful", "correct", "long"])
    config = AutoConfig.from_pretrained(folder)
    config.problem_type = problem
    config.save_pretrained(folder)
    ratings = pipeline("text-classification", folder)("the cat sat", top_k=None)
    for rating in ratings:
        found = values(f"classifier:{folder}:{rating['label']}", SAMPLES[:1])
        assert found == pytest.approx([rating["score"]], abs=1e-4)
