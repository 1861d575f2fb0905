"""Point output_dir/current at the version that it came from."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("rollback", __doc__)
