"""Train a draft model for target.name on data.train, then export and evaluate it."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("train", __doc__)
