"""Runs vLLM as a separate process: starts and stops it, and asks it for hidden states and timings."""
