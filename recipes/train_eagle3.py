"""Train an EAGLE-3 draft for target.name on data.train, then export and evaluate it."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("train_eagle3", __doc__, stage="train")
