"""From presets, config files and flags to validated settings."""
