"""The slow imports, which the fork server does once for all its children."""

import gc
import importlib

for name in (
    "megatron_ext.parallel.engine",
    "megatron_ext.stages.session",
    "hydra",
    "pytest",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

gc.freeze()  # Or each child's garbage collector would walk, and so copy, all that was imported.
