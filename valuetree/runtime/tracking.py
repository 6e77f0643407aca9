"""Logging to wandb: online if logged in and connected, else offline. It never prompts or fails."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import getproxies

from valuetree.errors import brief
from valuetree.runtime.console import say, warn

Rows = Sequence[Mapping[str, Any]]
_CONNECT_SECONDS = 3


def choose_mode() -> tuple[str, str]:
    """wandb's mode, and why. Left to itself, wandb prompts for a key, or raises in a batch job."""
    if os.environ.get("WANDB_MODE", "online") != "online":
        return os.environ["WANDB_MODE"], "WANDB_MODE says so"
    import wandb
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib import wbauth

    try:
        settings_file = wandb_setup.singleton().settings.settings_system
        settings = wandb.Settings(settings_system=settings_file, silent=True)
        settings.update_from_system_settings()  # `wandb offline` and `login --host` write these.
        settings.update_from_env_vars(dict(os.environ))
        if settings.mode in ("offline", "disabled"):
            return settings.mode, "wandb's settings say so"
        # Unlike wandb.login, this neither prints nor changes the session.
        credentials = wbauth.authenticate_session(
            host=settings.base_url, source="valuetree", prompt=False, update_session=False
        )
    except (wandb.Error, ValueError) as error:
        return "offline", brief(error)
    if credentials is None:
        return "offline", "not logged in"
    if not _can_reach(settings.base_url):
        return "offline", f"{urlparse(settings.base_url).hostname} cannot be reached"
    return "online", "logged in"


def _can_reach(url: str) -> bool:
    """Whether the server, or the proxy before it, accepts a connection."""
    first_hop = urlparse(getproxies().get(urlparse(url).scheme, url))
    port = first_hop.port or (80 if first_hop.scheme == "http" else 443)
    try:
        socket.create_connection((first_hop.hostname, port), timeout=_CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


class Tracker:
    """One wandb run, to be opened by the main process only."""

    def __init__(
        self,
        folder: Path,
        project: str,
        job: str,
        config: Mapping[str, Any],
        run_id: str | None = None,
    ) -> None:
        self._run: Any = None
        mode, reason = choose_mode()
        if mode == "disabled":
            return
        import wandb

        self._wandb: Any = wandb
        for attempt in dict.fromkeys([mode, "offline"]):
            try:
                self._run = self._wandb.init(
                    project=project,
                    name=f"{folder.resolve().name}-{job}",
                    job_type=job,
                    id=run_id,
                    resume="allow" if run_id and attempt == "online" else None,
                    dir=str(folder),
                    config=dict(config),
                    mode=attempt,
                    reinit="create_new",
                    settings=wandb.Settings(silent=True, console="off", init_timeout=30),
                )
            except Exception as error:
                reason = brief(error)
                continue
            if attempt == "online":
                say(f"wandb: {self._run.url}")
            else:
                latest = folder / "wandb" / "latest-run"
                say(f"wandb: offline ({reason}); `wandb sync {latest}` uploads it")
            return
        warn(f"wandb could not start, so results go to files only ({reason})")

    def log(self, values: Mapping[str, Any], **tables: Rows) -> None:
        """Log at our own `step`, if there is one, since an offline resume would count from 0."""

        def send() -> None:
            made = {name: self._table(rows) for name, rows in tables.items()}
            self._run.log({**values, **made}, step=values.get("step"), commit=True)

        self._attempt(send)

    def log_page(self, name: str, path: Path) -> None:
        """Log an HTML file as it is."""

        def send() -> None:
            page = self._wandb.Html(path.read_text(encoding="utf-8"), inject=False)
            self._run.log({name: page})

        self._attempt(send)

    def close(self) -> None:
        """Finish the run, which waits for its uploads."""
        self._attempt(lambda: self._run.finish())

    def _table(self, rows: Rows) -> Any:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        data = [[row.get(key) for key in columns] for row in rows]
        return self._wandb.Table(columns=columns, data=data)

    def _attempt(self, action: Callable[[], None]) -> None:
        if self._run is None:
            return
        try:
            action()
        except Exception as error:
            self._run = None
            warn(f"wandb stopped logging, so results go to files only ({brief(error)})")
