"""Reads users' data files and logs as conversations."""
