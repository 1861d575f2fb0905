"""The Hydra config groups. Hydra finds them through this package."""
