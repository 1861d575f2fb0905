"""Generates training data by having the target write prompts and answers."""
