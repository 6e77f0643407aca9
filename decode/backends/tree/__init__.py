"""The fast back end for attention models: one KV cache, shared along the tree of prefixes."""
