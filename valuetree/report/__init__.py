"""Figures as tables, pages and sheets."""
