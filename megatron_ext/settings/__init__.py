"""Pure functions that resolve the settings that the user left open.

Each takes a config and some facts, and returns a new config. None reads a file or talks to another rank: `run/` finds
the facts. No other package writes a config.
"""
