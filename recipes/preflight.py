"""Check the five guarantees, and a save and resume, with your layout, precision and launcher."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("preflight", __doc__)
