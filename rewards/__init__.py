"""Text in, score out. Internal."""
