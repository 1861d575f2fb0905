"""Train the served draft on the new logs in data.train or output_dir/logs, and promote the result if it is better."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("refresh", __doc__)
