"""The frozen target model: its files, hidden states, head and decoding. Knows no drafting method."""
