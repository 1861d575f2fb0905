"""The draft settings of the EAGLE-3 paper, for tests whose references or counts assume them."""

from megatron_ext.drafting.config import DraftConfig

_PAPER = {"fc_norm": False, "norm_output": False, "attention_init": "random", "chain_top_k": None}


def paper_config(*method, **settings):
    return DraftConfig(*method, **_PAPER | settings)
