"""`valuetree serve`: answer the OpenAI API until a signal comes."""

import gc
import os
import signal
import socket
import threading
from importlib.util import find_spec

from valuetree.commands import Values
from valuetree.config.layers import keys_of, layered, values_for, values_for_method
from valuetree.config.resolve import Decoding, resolve_command
from valuetree.config.serve import ServeSettings
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import say, warn
from valuetree.runtime.settings import MAX_TOKENS, show_settings

_EXTRA = ("llguidance", "prometheus_client", "starlette", "uvicorn")
# On a CPU, torch compiles a kernel for each size of batch, and keeps 1,024 of over 0.5 MB each.
# A server meets new sizes for hours. Compiling one again takes a millisecond.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
# An answer runs to its end, whatever a run was trained with or a config decodes files with.
_TO_THE_END = {"max_new_tokens": MAX_TOKENS, "ban_eos": False}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LAST_SECONDS = 10


def check(config: Values, flags: Values) -> tuple[ServeSettings, Decoding]:
    """Resolve the settings, and refuse a method that the models cannot run."""
    if not all(map(find_spec, _EXTRA)):
        raise ValuetreeError("serving needs more libraries: pip install 'valuetree[serve]'")
    from_environment = {"api_key": os.environ.get("VALUETREE_API_KEY") or None}
    settings, decoding = resolve_command(
        ServeSettings, flags, from_environment | _from_config(config, flags)
    )
    if settings.api_key is not None and not settings.api_key.get_secret_value():
        raise ValuetreeError("--api_key is empty: give a key, or drop the flag")
    decoding.runs.check(decoding.method)
    return settings, decoding


def _from_config(config: Values, flags: Values) -> Values:
    """What `decode` would take from the config, under the config's `serve` section."""
    section = layered(config.get("decode") or {}, config.get("serve") or {})
    merged = config | {"decode": section}
    method = {"method": flags.get("method") or values_for("decode", merged).get("method") or ""}
    only_ours = keys_of("serve") - keys_of("decode")
    own = {key: value for key, value in values_for("serve", config).items() if key in only_ours}
    values = own | values_for_method(merged, method) | method
    values |= {key: (config.get("serve") or {}).get(key, off) for key, off in _TO_THE_END.items()}
    if values.get("server"):
        raise ValuetreeError("serve runs its model itself: take server out of the config")
    return {key: value for key, value in values.items() if key in keys_of("serve")}


def bound_socket(host: str, port: int) -> socket.socket:
    """A socket that holds the address, and refuses connections until a server listens on it."""
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise ValuetreeError(
            f"cannot listen on {host}, port {port} ({error.strerror}): change --host or --port"
        ) from None
    return bound


def main(config: Values, flags: Values) -> None:
    """Load the models and serve. SIGTERM or Ctrl+C ends it once the requests in hand are done."""
    settings, decoding = check(config, flags)
    show_settings(settings, but=settings.models.options())
    with bound_socket(settings.host, settings.port) as bound:  # First, since loading takes long.
        address, port = bound.getsockname()[:2]
        if not settings.is_loopback and settings.api_key is None:
            warn(f"anyone who can reach {address} can use this server: set VALUETREE_API_KEY")
        for name, capacity in _KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)

        from valuetree.serve.models import ServedModels
        from valuetree.serve.server import Server

        models = ServedModels(settings, decoding)
        server = Server(settings, models)
        gc.freeze()  # Or each full collection would pause every stream to visit the libraries.
        host = f"[{address}]" if ":" in address else address
        bound.listen()
        # This ends the process even if a user's method or reward never returns.
        last_resort = threading.Timer(_LAST_SECONDS, os._exit, [0])
        before = {number: signal.signal(number, server.http.handle_exit) for number in _SIGNALS}
        try:
            say(f"models: {', '.join(models.by_name)}")
            say("for the playground, open this address in a browser, without /v1")
            say(f"serving at http://{host}:{port}/v1")
            server.run(bound, when_closed=last_resort.start)
        finally:
            last_resort.cancel()
            for number, handler in before.items():
                signal.signal(number, handler)
