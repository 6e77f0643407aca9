"""The settings of `valuetree serve`."""

from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from valuetree.config.settings import ModelSettings
from valuetree.runtime.settings import Count, NonNegative, Settings, Tokens, Width

# Each request decides these for itself, or they are about files.
NOT_FOR_A_SERVER = {"samples", "seed", "chat", "prompt_tokens", "trees", "kl"}
# Its models run in its own process.
NOT_FOR_A_SERVER |= {"server", "tokenizer", "concurrency", "server_timeout", "server_retries"}


class Limits(Settings):
    """What requests may ask for."""

    max_body_kb: Count = 1024
    """The largest body of a request."""
    max_request_tokens: Tokens = 8192
    """The most tokens in a prompt and its completion together, if the models' windows allow."""
    max_choices: Width = 64
    """The most completions in one request: its prompts times its n."""
    max_width: Width = 128
    """The most that a request may set a search's candidates, simulations or branching to."""
    max_logprobs: Width = 256
    """The most alternatives to each token that a request may ask for."""
    max_requests: Count = 256
    """How many requests may be uploading, running or waiting. Any more get the status 429."""
    client_timeout: Annotated[float, Field(ge=0.1, le=86_400)] = 30.0
    """How many seconds a client may keep a request waiting, to send it or to read its answer."""
    shutdown_timeout: Count = 60
    """For how many seconds a server that is stopping goes on with the requests that it has."""


class ServeSettings(Settings):
    """Answer the OpenAI API with a model, unsteered or by any method."""

    models: ModelSettings
    limits: Limits
    method: str = ""
    """The method behind every model name but `unsteered` and those of other methods."""
    host: str = "127.0.0.1"
    """The address to listen on. Any other than this machine's own lets others in."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    """The port to listen on; 0 takes a free one."""
    api_key: SecretStr | None = None
    """The key that requests must bear; by default VALUETREE_API_KEY, if that is set."""
    prompt_cache_gb: NonNegative = 0.5
    """Memory for recent prompts, so that a start that they share is read once."""
    share_prompts: bool | None = None
    """Let requests without a cache_salt share that memory, though one client could then tell what
    another has sent. By default, only clients on this machine do."""
    log_prompts: bool = False
    """Log each request's prompts."""

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        self.models.require_one_policy()
        return self
