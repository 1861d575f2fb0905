"""Point output_dir/current back at the version that the served draft was trained from."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("rollback", __doc__)
