"""Reads, templates, masks, orders and packs conversations. This package doesn't load a model."""
