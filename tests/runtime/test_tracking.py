"""Whether wandb is found to be logged in, and what it is sent. Its server is a local socket."""

import socket
import sys
from pathlib import Path

import pytest
import wandb

from valuetree.runtime import tracking
from valuetree.runtime.settings import Output


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A fresh account's server, named as `wandb login --host` names it. It does not listen yet."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(tracking, "getproxies", dict)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        host = f"http://127.0.0.1:{own.getsockname()[1]}"
        (tmp_path / "settings").write_text(f"[default]\nbase_url = {host}\n")
        wandb.teardown()  # It remembers where its settings are.
        yield own
        wandb.teardown()


def test_online_takes_a_login_and_a_server_that_answers(server, tmp_path):
    assert tracking.choose_mode() == ("offline", "not logged in")
    machine = f"127.0.0.1:{server.getsockname()[1]}"
    (tmp_path / "netrc").write_text(f"machine {machine} login user password {'0' * 40}\n")
    assert tracking.choose_mode() == ("offline", "127.0.0.1 cannot be reached")
    server.listen()
    assert tracking.choose_mode() == ("online", "logged in")


def test_a_malformed_key_stops_nothing(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "not a key")
    mode, reason = tracking.choose_mode()
    assert mode == "offline"
    assert "WANDB_API_KEY" in reason


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_the_mode_that_wandbs_own_command_wrote_is_kept(server, tmp_path, mode):
    with (tmp_path / "settings").open("a") as settings:
        settings.write(f"mode = {mode}\n")
    assert tracking.choose_mode() == (mode, "wandb's settings say so")


def test_with_no_key_a_run_and_its_resumption_are_logged_offline_as_one(server, train_flags, cli):
    said = cli("train", *train_flags, "--output_dir", "run").err
    assert said.count("wandb: offline (not logged in)") == 1
    cli("train", *train_flags, "--output_dir", "run", "--resume", "--steps", 3)
    wandb.teardown()
    logs = sorted(Path().glob("run/wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert b"explained_variance" in logs[0].read_bytes()


@pytest.mark.parametrize("log_texts", [False, True])
def test_texts_are_sent_only_when_asked_for(
    server, train_flags, cli, tmp_path, monkeypatch, log_texts
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["valuetree", "--system", "our secret"])
    (tmp_path / "c.yaml").write_text("compare: {methods: [{method: sample}], metrics: [length]}")
    prompts = train_flags[train_flags.index("--prompts") + 1]
    shared = ["--output_dir", "run", "--log_texts", log_texts]
    cli("train", *train_flags, "--system", "our secret", *shared)
    cli("compare", "--config", "c.yaml", "--checkpoint", "run", "--prompts", prompts, *shared)
    wandb.teardown()
    files = [path for path in tmp_path.glob("run/wandb/offline-run-*/**/*") if path.is_file()]
    sent = b"".join(path.read_bytes() for path in files)
    assert b"clip_fraction" in sent
    assert b"positions per token" in sent
    for text in (b"our secret", b"a dark night", b"<!doctype html>"):
        assert (text in sent) == log_texts


def test_report_to_none_starts_no_wandb(server, train_flags, cli, tmp_path):
    assert "wandb" not in cli("train", *train_flags, "--report_to", "none", "--output_dir", "r").err
    assert not (tmp_path / "r/wandb").exists()


def test_a_wandb_that_cannot_be_imported_stops_nothing(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    tracker = tracking.Tracker(tmp_path, Output(), "train", {})
    tracker.log({"step": 1})
    tracker.close()
    assert "results go to files only" in capsys.readouterr().err
