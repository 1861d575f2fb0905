"""Have the target answer generate.prompts, or prompts that it writes itself, to make training data."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("generate", __doc__)
