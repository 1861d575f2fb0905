"""The back ends that run the target: transformers in this process, a vLLM that we start, or the user's servers."""
