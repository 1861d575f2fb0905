"""Keeps a served draft fresh from its logs: what is new, the replayed sample, the gate, and the versions."""
