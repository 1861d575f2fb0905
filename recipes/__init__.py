"""Entry points. The only code that imports Hydra."""
