"""Ranks, and everything that imports megatron-core."""
