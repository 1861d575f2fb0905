"""The `megatron-eagle` command."""

import runpy
import sys

RECIPES = (
    "train",
    "train_eagle3",
    "refresh",
    "generate",
    "prepare_data",
    "cache_features",
    "evaluate",
    "measure_speedup",
    "export",
    "preflight",
    "submit",
)
COMMANDS = (*RECIPES, "serve", "monitor", "rollback", "gpu_report")


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    usage = f"usage: megatron-eagle {{{','.join(COMMANDS)}}} [--help] [key=value ...]"
    if name in ("-h", "--help"):
        print("\n  ".join(["usage: megatron-eagle RECIPE [--help] [key=value ...]\n\nrecipes:", *COMMANDS]))
    elif name in COMMANDS:
        runpy.run_module(f"megatron_ext.recipes.{name}", run_name="__main__")
    else:
        sys.exit(f"error: {name!r} is not a recipe. {usage}")
