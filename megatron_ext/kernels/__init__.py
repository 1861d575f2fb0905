"""Attention, the losses and elementwise work, as Triton kernels and in plain torch."""
