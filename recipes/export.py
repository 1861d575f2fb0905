"""Export the newest checkpoint of output_dir, or checkpoint.path, as a draft that vLLM and SGLang load."""

from megatron_ext.recipes.launch import launch

if __name__ == "__main__":
    launch("export", __doc__)
