"""The entry point for `--worker-extension-cls`."""


class WorkerExtension:
    """vLLM adds this class to the bases of each worker."""
