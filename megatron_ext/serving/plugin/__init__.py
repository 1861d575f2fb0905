"""Modules that vLLM's own Python imports. This folder goes on its path, so nothing here may import the package."""
