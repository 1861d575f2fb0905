"""Fine-tuning of a model's own multi-token prediction (MTP) head."""
