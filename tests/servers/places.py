"""Where `make test-servers` installs the servers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / ".servers/llama"
VLLM = ROOT / ".servers/vllm"
