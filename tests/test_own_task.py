"""Held-out figures, the critic from code, a method of one's own, and tables for other programs."""

import contextlib
import csv
import json
import re
import runpy
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import yaml
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification

import valuetree
from valuetree.config.layers import values_for
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint

ROOT = Path(__file__).parents[1]
LOOKAHEAD = f"{ROOT}/examples/lookahead.py:Lookahead"


def test_evaluation_leaves_training_as_it_was_and_keeps_the_best_checkpoint(assets, tmp_path, capsys):
    def reward(completions, prompts, trainer_state):
        bonus = 9 * (prompts[0] == "held out" and trainer_state.global_step == 1)
        return [score + bonus for score in tiny.vowels(completions)]

    settings = tiny.QUICK | {"steps": 4, "critic_steps": 1, "keep_checkpoints": 1, "goal_threshold": 1, "chat": False}
    plain = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, reward, tmp_path / "plain", **settings)
    held_out = {"eval_prompts": ["held out"] * 3, "eval_steps": 2}
    run = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, reward, tmp_path / "run", **settings, **held_out)
    torch.testing.assert_close(tiny.weights(run), tiny.weights(plain), atol=0, rtol=0)
    rows = tiny.rows(run / "metrics.jsonl")
    assert [row["step"] for row in rows if "eval/reward" in row] == [2, 4, 5]
    assert (rows[1]["eval/goal_rate"], rows[1]["eval/samples"][0]["prompt"]) == (100, "held out")
    assert rows[3]["eval/kl"] == rows[4]["eval/kl"] != 0
    assert [path.name for path in checkpoints_in(run)] == ["step-000002", "step-000005"]
    assert tiny.probe(run / "best") == tiny.probe(run / "checkpoints/step-000002")
    assert "the run should take about" in capsys.readouterr().err
    with pytest.raises(valuetree.ValuetreeError, match="--eval_prompts"):
        valuetree.Decoder(plain / "best")


def test_training_starts_from_a_critic_even_one_on_another_model(run, train_flags, assets, cli, tmp_path):
    flags = ["train", *train_flags, "--model", assets.llama, "--critic", run, "--output_dir", tmp_path / "run"]
    assert "another reward" in cli.fails(*flags, "--reward", "degenerate")
    cli(*flags, "--critic_learning_rate", 0, "--head_learning_rate", 0)
    assert tiny.probe(tmp_path / "run")[1] == pytest.approx(tiny.probe(run)[1], abs=1e-5)
    assert open_checkpoint(tmp_path / "run").manifest.reward_parts == open_checkpoint(run).manifest.reward_parts
    assert values_for("train", {"critic": "refit"}) == {}


def test_values_are_those_of_the_stock_classifier_after_each_token(run):
    stock = AutoPeftModelForSequenceClassification.from_pretrained(open_checkpoint(run).path / "critic", num_labels=1)
    ids = tiny.tokenizer()("we saw it").input_ids
    expected = [stock(torch.tensor([ids[:end]])).logits.item() for end in range(6, 10)]
    as_text, as_ids, empty = valuetree.Decoder(run).values(["we saw"] * 3, [" it", ids[6:], ""])
    assert as_text == as_ids == pytest.approx(expected, abs=1e-4)
    assert empty == pytest.approx(expected[:1], abs=1e-4)


def test_the_logits_processor_steers_generate_and_pipeline_as_guided_does(run):
    decoder, model = valuetree.Decoder(run), AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy)
    tokenizer = transformers.AutoTokenizer.from_pretrained(open_checkpoint(run).tokenizer, padding_side="left")
    tokenizer.pad_token, settings = tokenizer.eos_token, {"strength": 1e6, "branching": 5}  # So the best token wins.
    expected = decoder.generate(tiny.PROMPTS, "guided", ban_eos=True, **settings)
    assert expected != decoder.generate(tiny.PROMPTS, "greedy", ban_eos=True)
    options = {"logits_processor": [decoder.logits_processor(**settings)], "max_new_tokens": 5, "min_new_tokens": 5}
    output = model.generate(**tokenizer(tiny.PROMPTS, padding=True, return_tensors="pt"), **options)
    assert tokenizer.batch_decode(output[:, -5:], skip_special_tokens=True) == expected
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    found = pipeline(tiny.PROMPTS[0], return_full_text=False, clean_up_tokenization_spaces=False, **options)
    assert found[0]["generated_text"] == expected[0]


def test_a_method_in_a_file_gets_flags_a_row_and_a_check(run, assets, cli, tmp_path):
    decode = ["decode", "--checkpoint", run, "--prompts", assets.prompts, "--output", tmp_path / "out.jsonl"]
    (tmp_path / "mine.py").write_text((ROOT / "examples/lookahead.py").read_text())
    cli(*decode, "--method", f"{tmp_path}/mine.py:Lookahead", "--width", 1)
    decoder, own = valuetree.Decoder(run), runpy.run_path(f"{ROOT}/examples/lookahead.py")["Lookahead"]
    assert tiny.rows(tmp_path / "out.jsonl") == decoder.decode(tiny.PROMPTS, "greedy")
    assert (
        decoder.decode(["a"], own, width=3)
        == decoder.decode(["a"], own(width=3))
        == decoder.decode(["a"], LOOKAHEAD, width=3)
    )
    (tmp_path / "mine.py").write_text((ROOT / "examples/lookahead.py").read_text().replace("max(", "min("))
    assert "different method" in cli.fails(*decode, "--method", f"{tmp_path}/mine.py:Lookahead", "--width", 1)

    rows = [{"method": LOOKAHEAD, "depth": [0, 1]}, {"method": "mcts"}]
    (tmp_path / "my.yaml").write_text(yaml.safe_dump({"compare": {"methods": rows, "metrics": ["reward"]}}))
    compare = ["compare", "--config", tmp_path / "my.yaml", *decode[1:5], "--output_dir", tmp_path / "results"]
    table = cli(*compare, "--width", 2, "--format", "csv").out
    assert [row["method"] for row in csv.DictReader(table.splitlines())] == [
        "Lookahead depth=0",
        "Lookahead depth=1",
        "mcts",
    ]
    assert "keeps the rules" in cli("check-method", LOOKAHEAD, "--depth", 1).out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"critic"}', "set()", 'must hold "critic"'),
        ("values.index(max(values))", "__import__('random').randrange(2)", "search.rng"),
        ("while not node.done", "if not node.done", "finished node"),
        ("while not node.done", "while True", "check node.done"),
        ("search.decide(node)", "search.decide(children[0])", "search.decide"),
        ("yield from search.values", "yield search.values", "bare `yield`"),
        ("width: int", "seed: int", "rename it"),
        ("(valuetree.Method)", "", "must be a valuetree.Method"),
    ],
)
def test_the_check_names_a_broken_rule(cli, tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text((ROOT / "examples/lookahead.py").read_text().replace(old, new))
    assert message in cli.fails("check-method", f"{tmp_path}/mine.py:Lookahead")


def test_the_manual_shows_the_examples():
    for page, example in (("tutorial", "colours"), ("your-own-method", "lookahead")):
        snippet = re.search(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[1]
        assert snippet in (ROOT / f"examples/{example}.py").read_text()


def test_pass_at_k_worst_reward_and_a_threshold():
    rows = [{"prompt": prompt, "completion": text} for prompt, text in zip("ppqq", ("aa", "", "a", "a"), strict=True)]
    metrics = ["goal_rate", "pass_at_k", "worst_reward"]
    found = valuetree.evaluate(rows, reward=tiny.vowels, goal_threshold=2, metrics=metrics)
    assert [found[metric] for metric in metrics] == [25, 50, 0.5]


def test_a_reward_that_sees_the_answer_makes_best_of_n_an_oracle(assets, cli, tmp_path):
    (tmp_path / "r.py").write_text(
        "def right(completions, gold):\n    return list(map(str.count, completions, gold))\n"
    )
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "a", "gold": "e"}))
    reward, output = ["--reward", f"{tmp_path}/r.py:right"], tmp_path / "=a_b|<i>.jsonl"
    decode = ["--model", assets.gpt2, "--prompts", tmp_path / "q.jsonl", "--method", "best-of-n", "--guide", "reward"]
    cli("decode", *decode, *reward, "--output", output)
    with contextlib.chdir(tmp_path):
        tables = {
            form: cli("evaluate", output.name, *reward, "--metrics", "reward", "--format", form).out
            for form in ("csv", "markdown", "latex")
        }
    [row] = csv.DictReader(tables["csv"].splitlines())
    assert (row["method"], row["asks the reward"], float(row["reward"]) > 0) == ("'=a_b|<i>.jsonl", "oracle", True)
    assert r"| =a\_b\|\<i>.jsonl |" in tables["markdown"]
    assert r"=a\_b\textbar{}$<$i$>$.jsonl &" in tables["latex"]
