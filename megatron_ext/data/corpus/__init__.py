"""Storing the tokens, and ordering them into steps."""
