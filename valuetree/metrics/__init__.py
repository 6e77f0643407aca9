"""From generations to figures."""
