"""The training loop, checkpoints and preemption. This package is independent of the drafting method."""
