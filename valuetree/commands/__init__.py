"""One module for each command.

Each has `main(config, flags)`, which refuses all that it can before it imports torch.
"""

from typing import Any

Values = dict[str, Any]
"""Settings by their flat names, as a config or the command line gives them."""
