"""Users' files, as prompts and rows."""
