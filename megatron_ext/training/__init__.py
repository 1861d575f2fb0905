"""The training loop, checkpoints and preemption. Knows no drafting method."""
