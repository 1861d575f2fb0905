"""The parts that all drafting methods share: their protocols, their losses and the training-time test."""
