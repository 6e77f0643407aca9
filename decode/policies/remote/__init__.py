"""Policies that run on a server."""
