"""Logging to wandb: online if logged in and connected, else offline. It never prompts or fails."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlparse
from urllib.request import getproxies

from valuetree.errors import brief
from valuetree.runtime.console import say, warn
from valuetree.runtime.settings import Output

Rows = Sequence[Mapping[str, Any]]
_CONNECT_SECONDS = 3
_TEXT_SETTINGS = ("prompt", "system", "chat_template_kwargs", "stop")
_QUIET = {"silent": True, "console": "off", "init_timeout": 30}
_NO_COMMAND_LINE_OR_CODE = {"x_disable_meta": True, "disable_git": True, "save_code": False}


def choose_mode() -> tuple[str, str]:
    """wandb's mode, and why. Left to itself, wandb prompts for a key, or raises in a batch job."""
    if os.environ.get("WANDB_MODE", "online") != "online":
        return os.environ["WANDB_MODE"], "WANDB_MODE says so"
    try:  # The public wandb.login would wait on the network. These private names may move.
        import wandb
        from wandb.sdk import wandb_setup
        from wandb.sdk.lib import wbauth

        settings_file = wandb_setup.singleton().settings.settings_system
        settings = wandb.Settings(settings_system=settings_file, silent=True)
        settings.update_from_system_settings()  # `wandb offline` and `login --host` write these.
        settings.update_from_env_vars(dict(os.environ))
        if settings.mode in ("offline", "disabled"):
            return settings.mode, "wandb's settings say so"
        credentials = wbauth.authenticate_session(
            host=settings.base_url, source="valuetree", prompt=False, update_session=False
        )
    except Exception as error:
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
    """One wandb run, to be opened by the main process only. It sends texts only if asked to."""

    def __init__(
        self,
        folder: Path,
        output: Output,
        job: str,
        config: Mapping[str, Any],
        run_id: str | None = None,
    ) -> None:
        self._run: Any = None
        self._log_texts = output.log_texts
        mode, reason = choose_mode() if output.report_to == "wandb" else ("disabled", "")
        if mode == "disabled":
            return
        settings: dict[str, Any] = _QUIET | _NO_COMMAND_LINE_OR_CODE
        if not output.log_texts:
            config = {key: value for key, value in config.items() if not _is_text(key, value)}
        for attempt in dict.fromkeys([mode, "offline"]):
            try:
                import wandb

                self._run = wandb.init(
                    project=output.wandb_project,
                    name=f"{folder.resolve().name}-{job}",
                    job_type=job,
                    id=run_id,
                    resume="allow" if run_id and attempt == "online" else None,
                    dir=str(folder),
                    config=dict(config),
                    mode=cast(Any, attempt),
                    reinit="create_new",
                    settings=wandb.Settings(**settings),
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

    def log(self, values: Mapping[str, Any], report: Path | None = None, **tables: Rows) -> None:
        """Log figures, a page and tables. A name that ends in `samples` is a table of texts.

        They go to our own `step`, if there is one, since an offline resume would count from 0.
        """
        if not self._run:
            return
        with self._giving_up_on_error():
            import wandb

            logged = {}
            for name, value in {**values, **tables}.items():
                is_texts = name.endswith("samples")
                if is_texts and not self._log_texts:
                    continue
                if is_texts or name in tables:
                    columns = list(dict.fromkeys(key for row in value for key in row))
                    value = wandb.Table(columns, [list(map(row.get, columns)) for row in value])
                logged[name] = value
            if report and self._log_texts:
                logged["report"] = wandb.Html(report.read_text("utf-8"), inject=False)
            self._run.log(logged, step=values.get("step"), commit=True)

    def close(self) -> None:
        """Finish the run, which waits for its uploads."""
        if self._run:
            with self._giving_up_on_error():
                self._run.finish()

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            warn(f"wandb stopped logging, so results go to files only ({brief(error)})")


def _is_text(key: str, value: Any) -> bool:
    """Whether a setting holds words that the user wrote for a model, as some rewards do."""
    return key in _TEXT_SETTINGS or any(kind in str(value) for kind in ("prompt:", "ask:"))
