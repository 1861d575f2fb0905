"""Has one peer's own code write its tiny drafts into this folder, each with that peer's logits.

Run it with the Python of an environment that has the peer: `python write.py PEER`. The drafts here are from
nemo-automodel 0.7.0, specforge 0.2.0 and speculators 0.9.0, and each config names its transformers release.
"""

import os
import shutil
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")  # SpecForge's training pass is made for a GPU.

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

HERE = Path(__file__).resolve().parent
HIDDEN, VOCAB_SIZE, LENGTH, DEPTH, ANCHOR = 16, 24, 13, 3, 7
PRUNED = torch.tensor([1, 2, 5, 9, 10, 14, 20, 23])
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32

torch.manual_seed(0)
EMBEDDING = torch.randn(VOCAB_SIZE, HIDDEN).bfloat16().float()
TOKENS, TAPS = torch.randint(VOCAB_SIZE, (LENGTH,)), torch.randn(LENGTH, 3 * HIDDEN)
# Each peer's loader pairs the states of a token with the token after it.
NEXT_TOKENS, STATES, EVERY_TOKEN = TOKENS[None, 1:], TAPS[None, :-1], torch.ones(1, LENGTH - 1, dtype=torch.long)


def llama(layers, rope, **more):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    limits = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 256, "rms_norm_eps": 1e-3}
    return LlamaConfig(**sizes, **limits, head_dim=8, num_hidden_layers=layers, rope_parameters=dict(rope), **more)


def save_target(rope):
    target = LlamaForCausalLM(llama(8, rope))
    target.model.embed_tokens.weight.data.copy_(EMBEDDING)
    target.lm_head.weight.data.copy_(EMBEDDING.roll(1, 0))
    target.save_pretrained("target")
    return target


def randomise(draft):
    """As if trained, so that every weight and norm shows in the logits. bf16 holds the values exactly."""
    for name, weight in draft.named_parameters():
        if "embed_tokens" not in name:
            weight.data.copy_((0.25 * torch.randn_like(weight) + (weight.ndim == 1)).bfloat16())


def vocabulary_maps(vocabulary):
    """(t2d, d2t)."""
    return torch.isin(torch.arange(VOCAB_SIZE), vocabulary), vocabulary - torch.arange(len(vocabulary))


@contextmanager
def recording(draft, vocabulary):
    """Writes the inputs, and what the draft's head gave at each depth: [depth, tokens - 1, draft vocabulary]."""
    logits = []
    draft.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0].clone()))
    with torch.no_grad():
        yield
    inputs = {"tokens": TOKENS, "taps": TAPS, "embedding": EMBEDDING, "vocabulary": vocabulary}
    save_file({**inputs, "logits": torch.stack(logits)}, "expected.safetensors")


def specforge(export, rope, **settings):
    from specforge.algorithms.eagle3.model import OnlineEagle3Model
    from specforge.export.to_hf import export_to_hf
    from specforge.export.to_sglang import export_to_sglang
    from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig

    save_target(rope)
    config = llama(1, rope, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=len(PRUNED), **settings)
    config.to_json_file("draft.json")
    draft = AutoDraftModel.from_config(AutoDraftModelConfig.from_file("draft.json"))
    draft.load_embedding("target")
    draft.t2d, draft.d2t = vocabulary_maps(PRUNED)
    randomise(draft)
    with recording(draft, PRUNED):
        labels = torch.zeros(1, LENGTH - 1, VOCAB_SIZE)
        OnlineEagle3Model(draft, DEPTH)(NEXT_TOKENS, EVERY_TOKEN, labels, EVERY_TOKEN[..., None], STATES)
    trained = {name: tensor for name, tensor in draft.state_dict().items() if "embed" not in name}
    torch.save({"strategy": "eagle3", "draft_state_dict": trained}, "state.pt")
    if export == "hf":
        return export_to_hf("state.pt", "draft.json", "draft", embedding_source="target")
    return export_to_sglang("state.pt", "draft.json", "draft")


def speculators(rope, **settings):
    from speculators.models.eagle3 import Eagle3DraftModel
    from speculators.train.checkpointer import SingleGPUCheckpointer

    save_target(rope)
    common = {"verifier_name_or_path": "target", "draft_vocab_size": len(PRUNED), "ttt_steps": DEPTH}
    draft = Eagle3DraftModel.from_training_args(
        llama(1, rope), *vocabulary_maps(PRUNED), draft_attn_impl="sdpa", **common, **settings
    )
    randomise(draft)
    with recording(draft, PRUNED):
        draft(STATES, NEXT_TOKENS, torch.zeros_like(NEXT_TOKENS), ttt_steps=DEPTH)
    SingleGPUCheckpointer("saved").save_checkpoint(draft, torch.optim.AdamW(draft.parameters()), 0)
    return "saved/0"


def automodel(rope, vocabulary, **settings):
    """Its recipe starts from the target's whole config, and saves through its checkpointer."""
    from nemo_automodel.components.checkpoint.checkpointing import CheckpointingConfig
    from nemo_automodel.components.speculative.eagle import Eagle3TrainerModule, LlamaEagle3DraftModel

    target = save_target(rope)
    own = {"architectures": ["LlamaEagle3DraftModel"], "attn_implementation": "eager", "parallel_drafting": False}
    sizes = {"draft_vocab_size": len(vocabulary), "target_hidden_size": HIDDEN}
    draft = LlamaEagle3DraftModel(LlamaConfig.from_dict(target.config.to_dict() | own | sizes | settings))
    draft.copy_embeddings_from_target(target.get_input_embeddings())
    draft.set_vocab_mapping(vocabulary)
    randomise(draft)
    members, _ = vocabulary_maps(vocabulary)
    trainer = Eagle3TrainerModule(draft, selected_token_ids=vocabulary, selected_token_mask=members, ttt_steps=DEPTH)
    with recording(draft, vocabulary):
        trainer(NEXT_TOKENS, EVERY_TOKEN, EVERY_TOKEN, STATES, torch.zeros(1, LENGTH - 1, VOCAB_SIZE))
    places = {"checkpoint_dir": "saved", "model_repo_id": "target", "model_cache_dir": "cache"}
    form = {"model_save_format": "safetensors", "save_consolidated": True, "is_peft": False}
    config = CheckpointingConfig(enabled=True, model_state_dict_keys=list(draft.state_dict()), **places, **form)
    config.build(dp_rank=0, tp_rank=0, pp_rank=0, moe_mesh=None).save_model(draft, "saved", is_final_checkpoint=True)
    return "saved/model/consolidated"


def qwen3(layers):
    fields = llama(layers, PLAIN).to_dict()
    return Qwen3Config(**{key: value for key, value in fields.items() if key != "model_type"})


def save_block_logits(logits, head, vocabulary, **more):
    """[depth, draft vocabulary], of the block at `ANCHOR`, with the true tokens before each slot."""
    inputs = {"tokens": TOKENS, "taps": TAPS, "embedding": EMBEDDING, "head": head.detach().clone()}
    given = {"vocabulary": vocabulary, "anchor": torch.tensor([ANCHOR]), "logits": logits.detach().contiguous()}
    save_file(inputs | given | more, "expected.safetensors")


def automodel_dspark():
    from nemo_automodel.components.speculative.dspark.config import build_draft_config
    from nemo_automodel.components.speculative.dspark.draft_qwen3 import Qwen3DSparkModel
    from transformers.utils import ModelOutput

    target = save_target(PLAIN)
    shape = {"num_draft_layers": 2, "target_layer_ids": [1, 3, 4], "block_size": DEPTH, "mask_token_id": 22}
    heads = {"markov_rank": 4, "markov_head_type": "vanilla", "confidence_head_with_markov": True}
    config = build_draft_config(qwen3(8), ModelOutput(**shape, **heads, confidence_head_alpha=1, num_anchors=1))
    config._attn_implementation = "sdpa"
    draft = Qwen3DSparkModel(config)
    randomise(draft)
    draft.initialize_embeddings_and_head(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
    mask = torch.isin(torch.arange(LENGTH), torch.tensor([ANCHOR, ANCHOR + 1]))
    logits = draft(TOKENS[None], TAPS[None], mask[None].float()).draft_logits[0, 0]
    save_block_logits(logits, target.lm_head.weight, torch.arange(VOCAB_SIZE))
    draft.save_pretrained("saved")
    return "saved"


def choices_of(selector, logits, states):
    """The greedy path through DFlash 2's candidates."""
    path = [TOKENS[ANCHOR]]
    for slot_logits, state in zip(logits, states, strict=True):
        candidates, scores = selector.select(slot_logits, state, path[-1])
        path.append(candidates[scores.argmax()])
    return torch.stack(path[1:])


def speculators_block(method, vocabulary, **settings):
    from speculators import SpeculatorModel
    from speculators.train.checkpointer import SingleGPUCheckpointer

    target, kind = save_target(PLAIN), SpeculatorModel.registry[method]
    maps = vocabulary_maps(vocabulary) if len(vocabulary) < VOCAB_SIZE else (None, None)
    common = {"verifier_name_or_path": "target", "draft_vocab_size": len(vocabulary), "target_layer_ids": [2, 4, 5]}
    draft = kind.from_training_args(qwen3(2), *maps, draft_attn_impl="sdpa", mask_token_id=22, **common, **settings)
    randomise(draft)
    draft.load_verifier_weights()
    mask, documents = torch.arange(LENGTH)[None] == ANCHOR, torch.zeros(1, LENGTH, dtype=torch.long)
    given = TAPS[None], TOKENS[None], mask, torch.zeros(1, LENGTH, HIDDEN), documents
    states, logits, *_ = draft._backbone_forward(*given, max_anchors=1)
    if method == "dspark":
        logits = logits + draft.markov_head.block_bias(
            prev_token_ids=TOKENS[None, ANCHOR:][:, :DEPTH], hidden_states=states
        )
    more = {}
    if method == "dflash2":
        selector, states, logits = draft.candidate_selector, states[:, -DEPTH:], logits[:, -DEPTH:]
        more["choices"] = choices_of(selector, logits[0], states[0])
        every_token = vocabulary.expand_as(logits)
        logits = selector.score_candidates(logits, states, TOKENS[None, ANCHOR:][:, :DEPTH], every_token)
    save_block_logits(logits[0, -DEPTH:], target.lm_head.weight, vocabulary, **more)
    SingleGPUCheckpointer("saved").save_checkpoint(draft, torch.optim.AdamW(draft.parameters()), 0)
    return "saved/0"


DRAFTS = {
    "specforge-sglang": lambda: specforge("sglang", LLAMA3),
    "specforge-hf": lambda: specforge(
        "hf", PLAIN, fc_norm=True, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}
    ),
    "speculators-eagle3": lambda: speculators(LLAMA3, norm_before_residual=True, norm_before_fc=True),
    "speculators-eagle31": lambda: speculators(
        PLAIN, norm_before_residual=False, fc_norm=True, norm_output=True, target_layer_ids=[1, 3, 6]
    ),
    "nemo-automodel-eagle3": lambda: automodel(LLAMA3, PRUNED, fc_norm=False, norm_output=False),
    "nemo-automodel-eagle31": lambda: automodel(PLAIN, torch.arange(VOCAB_SIZE), fc_norm=True, norm_output=True),
    "nemo-automodel-dspark": automodel_dspark,
    "speculators-dspark": lambda: speculators_block("dspark", PRUNED, block_size=DEPTH, markov_rank=4),
    "speculators-dflash": lambda: speculators_block("dflash", torch.arange(VOCAB_SIZE), block_size=DEPTH + 1),
    "speculators-dflash2": lambda: speculators_block(
        "dflash2", torch.arange(VOCAB_SIZE), block_size=DEPTH + 1, conv_group_size=4, selector_rank=8, selector_top_k=6
    ),
}

if __name__ == "__main__":
    for name in (name for name in DRAFTS if name.startswith(sys.argv[1])):
        with TemporaryDirectory() as scratch, chdir(scratch):
            saved = Path(DRAFTS[name]())
            (HERE / name).mkdir(exist_ok=True)
            # speculators also saves a copy of its source, which is not kept.
            for path in [saved / "config.json", *saved.glob("model*"), Path("expected.safetensors")]:
                shutil.copyfile(path, HERE / name / path.name)
