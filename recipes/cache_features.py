"""Store the target's hidden states for data.train, so that training does not load its layers."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("cache_features", __doc__)
