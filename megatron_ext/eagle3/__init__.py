"""EAGLE-3: the draft model, its unroll, its loss and its export. This package uses no process group."""
