"""One module for each command.

Each has `check(config, flags)`, which refuses all that it can before torch is imported, and `run`,
which takes what `check` returned and does the work.
"""

from typing import Any

Values = dict[str, Any]
"""Settings by their flat names, as a config or the command line gives them."""
