"""Measure the acceptance length of draft.path by speculative decoding of the prompts in data.eval."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("evaluate", __doc__)
