"""Checks the five guarantees on a tiny made-up run, against one process of plain torch."""
