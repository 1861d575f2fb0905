"""Read, template, mask, order and pack conversations. Knows no model."""
