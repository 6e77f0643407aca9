"""Logging to wandb: online when the user is logged in and connected, else offline. It never prompts or fails."""

import netrc
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlparse
from urllib.request import getproxies

from valuetree.errors import brief
from valuetree.runtime.console import say, warn


def choose_mode() -> tuple[str, str]:
    """wandb's mode, and why. Left to itself, wandb prompts for a key, or raises where there is no terminal."""
    if os.environ.get("WANDB_MODE", "online") != "online":
        return os.environ["WANDB_MODE"], "WANDB_MODE says so"
    import wandb

    stored = wandb.Settings()
    stored.update_from_system_settings()  # Where `wandb offline` and `wandb disabled` leave their word.
    if stored.mode in ("offline", "disabled") and "WANDB_MODE" not in os.environ:
        return stored.mode, "wandb's settings say so"
    server = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai"))
    if not (os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE") or _in_netrc(server.netloc)):
        return "offline", "not logged in"
    first_hop = urlparse(getproxies().get(server.scheme, "")) if server.scheme in getproxies() else server
    try:
        port = first_hop.port or (80 if first_hop.scheme == "http" else 443)
        socket.create_connection((first_hop.hostname, port), timeout=3).close()
    except OSError:
        return "offline", f"{server.hostname} cannot be reached"
    return "online", "logged in"


def _in_netrc(host: str) -> bool:
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class Tracker:
    """One wandb run, to be opened by the main process only."""

    def __init__(
        self, folder: Path, project: str, job: str, config: Mapping[str, Any], run_id: str | None = None
    ) -> None:
        self._run: Any = None
        mode, reason = choose_mode()
        if mode == "disabled":
            return
        import wandb

        self._wandb = wandb
        for attempt in dict.fromkeys([mode, "offline"]):
            try:
                self._run = wandb.init(
                    project=project,
                    name=f"{folder.resolve().name}-{job}",
                    job_type=job,
                    id=run_id,
                    resume="allow" if run_id and attempt == "online" else None,
                    dir=str(folder),
                    config=dict(config),
                    mode=cast(Any, attempt),
                    reinit="create_new",
                    settings=wandb.Settings(silent=True, console="off", init_timeout=30),
                )
            except Exception as error:
                reason = brief(error)
                continue
            offline = f"offline ({reason}); `wandb sync {folder / 'wandb' / 'latest-run'}` uploads it"
            say(f"wandb: {self._run.url if attempt == 'online' else offline}")
            return
        warn(f"wandb could not start, so results go to files only ({reason})")

    def log(self, values: Mapping[str, Any], **tables: Sequence[Mapping[str, Any]]) -> None:
        """At our own `step`, if there is one: an offline resume would restart wandb's count at 0."""

        def content() -> dict[str, Any]:
            made = {}
            for name, rows in tables.items():
                columns = list(dict.fromkeys(key for row in rows for key in row))
                made[name] = self._wandb.Table(
                    columns=columns, data=[[row.get(key) for key in columns] for row in rows]
                )
            return {**values, **made}

        self._attempt(lambda: self._run.log(content(), step=values.get("step"), commit=True))

    def log_page(self, name: str, path: Path) -> None:
        self._attempt(lambda: self._run.log({name: self._wandb.Html(path.read_text(encoding="utf-8"), inject=False)}))

    def close(self) -> None:
        self._attempt(lambda: self._run.finish())

    def _attempt(self, action: Callable[[], None]) -> None:
        if self._run is None:
            return
        try:
            action()
        except Exception as error:
            self._run = None
            warn(f"wandb stopped logging, so results go to files only ({brief(error)})")
