"""Have the target write prompts and answers."""
