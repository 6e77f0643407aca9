"""Whether wandb is found to be logged in. No test here opens a connection."""

import subprocess
import sys

import pytest
import wandb
from wandb.sdk.lib import wbauth

from valuetree.runtime import tracking


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """A fresh account, and the addresses whose reach is asked about."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    addresses = []
    monkeypatch.setattr(tracking, "_can_reach", lambda url: addresses.append(url) or True)
    wandb.teardown()  # It remembers where its settings are.
    yield addresses
    wandb.teardown()


def test_a_fresh_login_is_found_at_wandbs_own_default_host(asked):
    assert tracking.choose_mode() == ("offline", "not logged in")
    host = wandb.Settings().base_url
    wbauth.write_netrc_auth(host=host, api_key="0" * 40)
    assert tracking.choose_mode() == ("online", "logged in")
    assert asked == [host]


def test_a_login_to_a_server_of_ones_own_is_found(asked, tmp_path):
    host = "http://127.0.0.1:8080"
    (tmp_path / "settings").write_text(f"[default]\nbase_url = {host}\n")
    wbauth.write_netrc_auth(host=host, api_key="0" * 40)
    assert tracking.choose_mode() == ("online", "logged in")
    assert asked == [host]


def test_a_malformed_key_stops_nothing(asked, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "not a key")
    mode, reason = tracking.choose_mode()
    assert (mode, asked) == ("offline", [])
    assert "WANDB_API_KEY" in reason


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_the_users_own_wandb_mode_is_kept(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-m", "wandb", mode], check=True, capture_output=True)
    assert tracking.choose_mode() == (mode, "wandb's settings say so")
