"""Scores, tables and the report. Internal."""
