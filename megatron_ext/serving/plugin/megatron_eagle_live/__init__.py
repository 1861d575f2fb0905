"""The plugin of `megatron-eagle serve`, which logs a vLLM server's calls and replaces its draft.

It runs in vLLM's own Python, so it imports only the standard library and what vLLM depends on.
"""
