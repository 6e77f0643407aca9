"""An export stands alone, opens in stock libraries, and goes to a hub and back."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import valuetree
from tests.support import decoding, plain, tiny
from tests.support.hub import Hub


@pytest.mark.parametrize(("lora", "merge"), [(True, False), (True, True), (False, True)])
def test_an_export_needs_neither_its_run_nor_its_base_nor_its_place(train_flags, assets, cli, tmp_path, lora, merge):
    source, out = tmp_path / "source", tmp_path / "out"
    base, run = shutil.copytree(assets.llama, source / "base"), source / "run"
    cli("train", *train_flags, "--model", base, "--lora", lora, "--eval_prompts", assets.prompts, "--output_dir", run)
    (source / "my.yaml").write_text("compare: {methods: [{name: searched, method: mcts}], metrics: [reward]}")
    cli(
        "compare",
        "--config",
        source / "my.yaml",
        "--checkpoint",
        run,
        "--prompts",
        assets.prompts,
        "--output_dir",
        run / "results",
    )
    cli("export", "--checkpoint", run / "best", "--output_dir", out, "--merge", merge)

    def behaviour(checkpoint):
        decoder = valuetree.Decoder(checkpoint)
        return decoder.decode(tiny.PROMPTS, "guided"), decoder.decode(tiny.PROMPTS, "mcts", kl_term=True)

    expected, (logprob, value) = behaviour(run), decoding.probe(run)
    shutil.rmtree(source)
    stock = (transformers.AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(out)
    assert float(plain.logits(stock, [4, 5, 6]).log_softmax(0)[7]) == pytest.approx(logprob, abs=1e-4)
    if merge:
        critic = transformers.AutoModelForSequenceClassification.from_pretrained(out / "critic")
        assert critic(torch.tensor([[4, 5, 6, 7]])).logits.item() == pytest.approx(value, abs=1e-4)
        assert not list(out.rglob("adapter_*"))
    moved = out.rename(tmp_path / "moved")
    assert behaviour(moved) == expected
    card = (moved / "README.md").read_text()
    assert all(word in card for word in ("eval/reward", "| searched |", "learning", "valuetree.Decoder"))
    assert str(tmp_path.parent) not in card + (moved / "manifest.json").read_text()
    reward = f"classifier:{assets.classifier}:positive"
    refit = valuetree.fit_critic(moved, tiny.PROMPTS, reward, tmp_path / "refit", steps=1, episodes_per_step=4)
    assert decoding.probe(refit)[0] == pytest.approx(logprob, abs=1e-4)


def test_an_export_replaces_only_an_export_and_only_its_files(run, cli, tmp_path):
    export = ["export", "--checkpoint", run, "--output_dir", tmp_path / "out"]
    cli(*export)
    (tmp_path / "out/notes.txt").write_text("mine")
    assert "--overwrite" in cli.fails(*export)
    cli(*export, "--overwrite", "--merge")
    assert (tmp_path / "out/notes.txt").exists()
    assert not list(tmp_path.rglob("adapter_*"))
    assert "not an export" in cli.fails(*export, "--overwrite", "--output_dir", tmp_path)


def test_an_export_is_pushed_and_opens_by_its_id(run, tmp_path):
    script = f"""if True:
        import valuetree
        from valuetree.cli import main
        export = ["export", "--checkpoint", {str(run)!r}, "--push_to_hub", "team/model", "--output_dir"]
        assert [main([*export, "a"]), main([*export, "b"]), main([*export, "c", "--merge", "--overwrite"])] == [0, 1, 0]
        assert main(["decode", "--checkpoint", "team/model", "--prompt", "a", "--method", "guided"]) == 0
        print(valuetree.Decoder("team/model").decode(["we saw"], "mcts")[0]["token_ids"])
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.commits = {}, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        local |= {"HF_TOKEN": "stand-in", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | local, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == valuetree.Decoder(run).decode(["we saw"], "mcts")[0]["token_ids"]
    assert (server.commits, server.created.get("private") or server.created["visibility"] == "private") == (2, True)
    assert server.files.keys() == {path.relative_to(tmp_path / "c").as_posix() for path in tmp_path.glob("c/**/*.*")}
