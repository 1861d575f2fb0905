"""What all drafting methods share: their protocols, losses, speculative decoding and its report."""
