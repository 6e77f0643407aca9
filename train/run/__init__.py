"""A run directory: what it starts from, its checkpoints, and resuming it."""
