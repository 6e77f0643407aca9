"""`valuetree decode`."""

import json
import shutil

import pytest
from peft import AutoPeftModelForCausalLM

import valuetree
from tests.support import plain, tiny
from valuetree.rewards.specs import terms_to_store
from valuetree.storage.checkpoints import open_checkpoint


def test_an_overlong_prompt_is_named_before_any_work_and_an_empty_one_starts_the_text(
    assets, cli, tmp_path
):
    (tmp_path / "p.txt").write_text("short\n" + "a" * 120)
    decode = ["decode", "--model", assets.gpt2, "--method", "greedy"]
    assert "p.txt, line 2: 120 tokens plus 20" in cli.fails(
        *decode, "--prompts", tmp_path / "p.txt", "--output", tmp_path / "out.jsonl"
    )
    assert not list(tmp_path.glob("out*"))
    assert "<eos>" + cli(*decode, "--prompt", "").out == cli(*decode, "--prompt", "<eos>").out


@pytest.mark.parametrize("has_terms", [False, True])
def test_a_manifest_cannot_make_us_run_code(run, cli, tmp_path, has_terms):
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "trap.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(completions): return [0] * len(completions)"
    )
    manifest = open_checkpoint(tmp_path / "run").path / "manifest.json"
    trap = f"{tmp_path}/trap.py:f"
    changed = {"reward": trap, "reward_terms": terms_to_store(trap) if has_terms else None}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changed))
    decode = ["decode", "--checkpoint", tmp_path / "run", "--prompt", "a", "--method", "best-of-n"]
    assert "only when you name it" in cli.fails(*decode, "--guide", "reward")
    assert "only when you name it" in cli.fails(
        "fit-critic", "--checkpoint", tmp_path / "run", "--prompts", "demo:test/neutral"
    )
    cli(*decode, "--output", tmp_path / "out.jsonl")
    assert "only when you name it" in cli.fails(
        "evaluate", tmp_path / "out.jsonl", "--metrics", "reward"
    )
    assert not (tmp_path / "ran").exists()
    cli(*decode, "--guide", "reward", "--reward", f"{tmp_path}/trap.py:f")
    assert (tmp_path / "ran").exists()


def test_remote_code_runs_only_on_request(assets, cli, tmp_path):
    folder = shutil.copytree(assets.gpt2, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    }
    (folder / "config.json").write_text(json.dumps(custom))
    assert "--trust_remote_code" in cli.fails(
        "decode", "--model", folder, "--prompt", "a", "--method", "greedy"
    )
    assert not (tmp_path / "ran").exists()


def test_explain_shows_the_search_and_text_stays_text(run, cli):
    prompt = "\x1b]0;title\x07[bold red]a[/]"
    done = cli(
        "decode",
        "--checkpoint",
        run,
        "--prompt",
        prompt,
        "--method",
        "mcts",
        "--explain",
        "--ban_eos",
    )
    assert done.out.count("chosen") == done.out.count("favourite") == 5
    assert "\x1b" not in done.out + done.err
    assert "\\x1b]0;title\\x07[bold red]a[/]" in done.out


def decoded(cli, *flags):
    return [json.loads(line)["token_ids"] for line in cli("decode", *flags).out.splitlines()]


def test_untrained_decodes_with_the_model_that_training_started_from(run, assets, cli):
    flags = ["--prompts", assets.prompts, "--method", "sample", "--max_new_tokens", 5]
    base = decoded(cli, *flags, "--model", assets.gpt2)
    assert (
        decoded(cli, *flags, "--checkpoint", run, "--untrained")
        == base
        != decoded(cli, *flags, "--checkpoint", run)
    )


def test_kl_term_charges_the_search_the_runs_own_penalty(run, assets):
    decoder = valuetree.Decoder(run)
    [free], [charged] = (
        decoder.decode(["we"], "mcts", simulations=1, trees=1, kl_term=flag)
        for flag in (False, True)
    )
    child, ids = charged["trees"][0]["children"][0], tiny.tokenizer()("we").input_ids
    models = (
        AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy),
        tiny.language_model("gpt2"),
    )
    policy, reference = (
        float(plain.logits(model, ids).log_softmax(0)[child["token"]]) for model in models
    )
    assert abs(policy - reference) > 0.01
    assert child["q"] - free["trees"][0]["children"][0]["q"] == pytest.approx(
        -0.05 * (policy - reference), abs=3e-5
    )


def test_usual_lengths_and_one_set_length_do_not_share_a_file(cli, tmp_path):
    model = tiny.save(tiny.language_model("llama", max_position_embeddings=600), tmp_path / "model")
    chat = [{"role": "user", "content": "we saw"}]
    prompts = tmp_path / "mixed.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in ("we saw", chat)))
    decode = ["decode", "--model", model, "--prompts", prompts, "--method", "sample"]
    cli(*decode, "--output", tmp_path / "out.jsonl")
    refusal = cli.fails(*decode, "--output", tmp_path / "out.jsonl", "--max_new_tokens", 512)
    assert "different lengths" in refusal


def test_a_temperature_too_small_for_float32_is_greedy(assets, cli):
    decode = ["decode", "--model", assets.llama, "--prompt", "we saw", "--method"]
    assert cli(*decode, "sample", "--temperature", 1e-50).out == cli(*decode, "greedy").out
