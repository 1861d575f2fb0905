"""Tokenise the data with no weights and no GPU, print its summary, and write a sample of rows to look at."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("prepare_data", __doc__)
