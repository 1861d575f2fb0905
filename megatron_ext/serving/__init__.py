"""vLLM as a separate process: starting and stopping it, and asking it for hidden states and timings."""
