"""GPUs and their speeds, and the time that a forward pass takes on them."""
