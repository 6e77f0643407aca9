"""The OpenAI-compatible server. docs/serving.md is its manual."""
