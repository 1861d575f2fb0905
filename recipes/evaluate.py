"""Measure the acceptance length of eval.draft, or of the draft in output_dir, on unseen prompts."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("evaluate", __doc__)
