"""Hold monitor.server's acceptance length against the card of output_dir/current. Exit with 3 if it has fallen."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("monitor", __doc__)
