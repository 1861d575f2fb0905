"""The frozen target model: its files, hidden states, head and decoding. It is independent of any drafting method."""
