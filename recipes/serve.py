"""Start vLLM on the target and output_dir/current. It logs calls for refresh, and takes up each promoted draft."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("serve", __doc__)
