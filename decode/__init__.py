"""Decoding methods and the engine under them. Internal."""
