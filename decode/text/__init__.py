"""Between tokens and text: prompts, stop texts and streams."""
