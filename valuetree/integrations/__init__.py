"""Steering inside the decoding loops of transformers and vLLM."""
