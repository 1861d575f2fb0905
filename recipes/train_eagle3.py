"""Train an EAGLE-3 draft for target.name on data.train, export it, and report its acceptance length."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("train_eagle3", __doc__, stage="train")
