"""Presets, launch configs and the demo's prompts."""
