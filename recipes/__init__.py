"""The command-line entry points. No other package imports Hydra."""
