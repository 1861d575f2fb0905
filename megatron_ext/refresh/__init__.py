"""Keeps a served draft up to date from its logs: finds new calls, replays old ones, and gates each new version."""
