"""EAGLE-3: the draft, its unroll and loss, decoding and export. Knows no process group."""
