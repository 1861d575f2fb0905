"""Time vLLM with and without a draft, and write speedup.json. This needs engine.python."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("measure_speedup", __doc__)
