"""Time vLLM on data.eval with and without draft.path, and write speedup.json. It needs engine.python."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("measure_speedup", __doc__)
