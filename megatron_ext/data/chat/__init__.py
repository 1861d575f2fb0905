"""Converts conversations to tokens and loss masks."""
