"""Stores the tokenised data, and orders it into optimizer steps."""
