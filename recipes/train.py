"""Train a draft of any draft.method for target.name, then export and evaluate it."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("train", __doc__)
