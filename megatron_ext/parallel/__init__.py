"""The ranks of a run, and all the code that imports megatron-core."""
