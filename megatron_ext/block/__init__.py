"""Block drafters, which propose all their tokens in one pass: DFlash, and DSpark, which adds two heads to it."""
