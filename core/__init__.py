"""Models, checkpoints, files and tracking. Internal."""
