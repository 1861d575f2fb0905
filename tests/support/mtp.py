"""Tiny random targets that ship with an MTP head, and that head's slow definition, from the tensors in their files."""

import copy
import itertools
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.targets import YARN, save_target

_QWEN = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS["shared_expert_intermediate_size"] = 32
_GROUPED_EXPERTS = {
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # vLLM reads these, and transformers assumes them.
_DEEPSEEKS_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
FAMILIES = {
    "qwen3_5_text": _QWEN | {"mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": _QWEN | _QWEN_EXPERTS | {"mtp_num_hidden_layers": 1},
    "qwen3_next": _QWEN | _QWEN_EXPERTS,
    "deepseek_v3": _GROUPED_EXPERTS | _LATENT | {"num_key_value_heads": 4, "rope_parameters": _DEEPSEEKS_YARN},
    "glm4_moe": _GROUPED_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
}


def names_in(config):
    """Those of the embedding's norm, the state's, the projection, the last norm and the layer."""
    if config.model_type.startswith("qwen"):
        return [f"mtp.{name}." for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "layers.0")]
    layer = f"model.layers.{config.num_hidden_layers}."
    return [f"{layer}{name}." for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")] + [layer]


def scrambled_head(config, seed=0):
    """Named as a maker's are. Qwen3.5 stacks its experts, and the others store each apart."""
    torch.manual_seed(seed)
    with torch.device("meta"):
        last_layer = AutoModelForCausalLM.from_config(config).model.layers[-1]
    *ends, layer = names_in(config)
    hidden = config.hidden_size
    shapes = dict(
        zip([f"{name}weight" for name in ends], [[hidden], [hidden], [hidden, 2 * hidden], [hidden]], strict=True)
    )
    shapes |= {layer + name: weight.shape for name, weight in last_layer.state_dict().items()}
    head = {}
    for name, shape in shapes.items():
        head[name] = torch.randn(shape) * (0.3 if len(shape) == 1 else shape[-1] ** -0.5)
        head[name] += "norm" in name and not name.startswith("mtp.")
    return head if config.model_type == "qwen3_5_moe_text" else _each_expert_apart(head)


def _each_expert_apart(head):
    apart = {name: tensor for name, tensor in head.items() if tensor.ndim < 3}
    for name in head.keys() - apart.keys():
        experts, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, matrix in enumerate(head[name]):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                apart[f"{experts}.{number}.{part}.weight"] = rows.clone()
    return apart


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | tensors, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_target_with_head(folder, family, **changes):
    save_target(folder, family, **FAMILIES[family] | changes)
    add_tensors(folder, scrambled_head(AutoConfig.from_pretrained(folder)))
    return folder


class SlowHead(torch.nn.Module):
    """The formula, with the target's own last layer as transformers runs it, and no cache."""

    def __init__(self, target, head_folder=None):
        super().__init__()
        kernels = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32, **kernels).requires_grad_(False)
        stored = {name: t.float() for name, t in load_file((head_folder or target) / "model.safetensors").items()}
        *ends, prefix = names_in(self.target.config)
        self.kind, body = self.target.config.model_type, self.target.model
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(body.norm) for _ in range(3))
        self.fc, self.layer = torch.nn.Linear(1, 1, bias=False), copy.deepcopy(body.layers[-1])
        for module, name in zip(
            [self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.fc, self.norm], ends, strict=True
        ):
            module.weight = torch.nn.Parameter(stored[f"{name}weight"])
        self.layer.load_state_dict({name: _joined(stored, prefix + name) for name in self.layer.state_dict()})
        self.layer.requires_grad_()

    def states(self, tokens):
        return self.target.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def chain(self, states, embeddings):
        """`states` go up to the anchor, and `embeddings` from token 1 to the last that is fed. Yields each's logits."""
        if not self.kind.startswith("qwen"):
            embeddings = torch.cat([0 * embeddings[:1], embeddings[1:]])
        while len(states) <= len(embeddings):
            halves = self.pre_fc_norm_embedding(embeddings[: len(states)]), self.pre_fc_norm_hidden(states)
            rows, positions = self.fc(torch.cat(halves, -1))[None], torch.arange(len(states))[None]
            angles = self.target.model.rotary_emb(rows, positions.expand(3, 1, -1) if "3_5" in self.kind else positions)
            last = self.layer(rows, position_embeddings=angles, attention_mask=None)[0, -1:]
            yield self.target.lm_head(self.norm(last))[0]
            states = torch.cat([states, self.norm(last)])

    def embed(self, tokens):
        return self.target.model.embed_tokens(torch.as_tensor(tokens))


def _joined(stored, name):
    if name in stored:
        return stored[name]
    experts, _, kind = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    count = sum(key.startswith(experts) and key.endswith("down_proj.weight") for key in stored)
    return torch.stack([torch.cat([stored[f"{experts}.{n}.{part}.weight"] for part in parts]) for n in range(count)])


def store_in_fp8(folder, block, scale_name="weight_scale_inv", **quantisation):
    """As DeepSeek does, with a loop over the blocks. Gives the values that the files then mean."""
    path, meant, tensors = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(path).items():
        meant[name], tensors[name] = tensor.clone(), tensor.clone()
        if name.endswith(("_proj.weight", "_mqa.weight")) and "eh_proj" not in name:
            rows, columns = (range(0, size, step) for size, step in zip(tensor.shape, block, strict=True))
            small, scales = torch.empty_like(tensor, dtype=torch.float8_e4m3fn), torch.empty(len(rows), len(columns))
            for (i, top), (j, left) in itertools.product(enumerate(rows), enumerate(columns)):
                place = slice(top, top + block[0]), slice(left, left + block[1])
                scales[i, j] = tensor[place].abs().max() / 448
                small[place] = tensor[place] / scales[i, j]
                meant[name][place] = small[place].float() * scales[i, j]
            tensors |= {name: small, name.replace("weight", scale_name): scales}
    save_file(tensors, path, {"format": "pt"})
    blocks = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    edit_config(folder, quantization_config=quantisation or blocks)
    return meant


def split_into_shards(folder):
    """The head lies in the last two of three, beside other tensors. Gives their names."""
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    lay_out(folder, lambda number, name: shards[0 if "model.layers.0." in name else 1 + number % 2])
    return shards


def lay_out(folder, file_of):
    """Moves each tensor of `model.safetensors` to the file for its number and name, and writes the index."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: file_of(number, name) for number, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
