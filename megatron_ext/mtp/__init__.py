"""Tuning a model's own multi-token-prediction (MTP) head."""
