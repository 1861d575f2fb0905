"""The slow imports, which the fork server does once for all its children."""

import gc
import importlib

gc.disable()  # Imports leave little garbage, and looking for it is slow.
for name in (
    "megatron_ext.parallel.updater",
    "megatron_ext.run.session",
    "megatron_ext.stages.train",
    "megatron_ext.recipes.launch",
    "tests.support.runs",
    "megatron.core.models.mimo",  # megatron-core imports it for any optimizer, and most of itself with it.
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",  # And this for any TransformerConfig.
    "numpy.ma",
    "pytest",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

gc.freeze()  # Or each child's garbage collector would walk, and so copy, all that was imported.
gc.enable()
