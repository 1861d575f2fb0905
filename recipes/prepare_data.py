"""Tokenise the data, print a summary, and write a sample to inspect. This needs no weights or GPU."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("prepare_data", __doc__)
