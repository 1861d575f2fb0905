"""Train EAGLE-3 draft models for speculative decoding."""
