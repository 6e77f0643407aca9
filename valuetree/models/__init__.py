"""Hugging Face models, critics and tokenizers."""
