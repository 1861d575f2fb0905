"""Check gradients, checkpoints and kernels on your devices, with your job's config and launcher."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("preflight", __doc__)
