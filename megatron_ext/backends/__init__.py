"""Who runs the target: transformers in this process, a vLLM that we start, or servers of the user's."""
