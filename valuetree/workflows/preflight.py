"""Checks."""

