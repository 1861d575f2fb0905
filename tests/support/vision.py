"""Tiny random targets that take images, with their families' real processors and templates, and images for them."""

import base64
import io
import re
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
import transformers as T
from PIL import Image
from safetensors.torch import load_file, save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.records import Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.target import loading
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.embedding_and_head import load_embedding_and_head
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.processor import image_format

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
# vLLM's CPU attention has no heads under 32 wide.
TEXT = {"hidden_size": 128, "intermediate_size": 48, "num_hidden_layers": 7, "num_attention_heads": 4, "head_dim": 32}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.1, "bos_token_id": None}
TOWER = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TILED = {**TOWER, "image_size": 28, "patch_size": 7}
QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 32, "depth": 3, "num_heads": 2, "out_hidden_size": 128}
QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_LONG_SYSTEM_PROMPT = r"(?s)(set default_system_message =).*?(?=-?%})"  # Mistral's would fill the context.
_OF_PARTS = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text or '[IMAGE]' }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
SQUARE = {"height": 28, "width": 28}


def _tokenizer(eos, special, **named):
    """Padding is id 0, as in Gemma 4, where vLLM counts on that."""
    alphabet = {symbol: index for index, symbol in enumerate(["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([eos, "<pad>", "<bos>", *special, *named.values()])
    usual = {"eos_token": eos, "pad_token": "<pad>", "bos_token": "<bos>"}
    return T.PreTrainedTokenizerFast(tokenizer_object=backend, **usual, extra_special_tokens=named)


def _ids(tokenizer, **tokens):
    return {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _llava():
    tokenizer = _tokenizer("</s>", ["<image>"])
    images = T.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=SQUARE)
    processor = T.LlavaProcessor(images, tokenizer, 7, "default", num_additional_image_tokens=1)
    config = {"text_config": {"model_type": "llama"}, "vision_config": {**TILED, "model_type": "clip_vision_model"}}
    return processor, "llava_next", config | _ids(tokenizer, image_token_index="<image>")


def _mistral3():
    tokenizer = _tokenizer("</s>", ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    images = T.PixtralImageProcessor(size={"longest_edge": 56}, patch_size=7)
    processor = T.PixtralProcessor(images, tokenizer, patch_size=7, spatial_merge_size=2)
    tower = {**TOWER, "image_size": 56, "patch_size": 7, "head_dim": 32}
    config = {"text_config": {"model_type": "mistral", "sliding_window": None}, "vision_config": tower}
    return processor, "mistral_medium_3_5", config | _ids(tokenizer, image_token_index="[IMG]")


def _gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<end_of_turn>", ["<start_of_turn>"], **named)
    processor = T.Gemma3Processor(T.Gemma3ImageProcessor(size=SQUARE), tokenizer, image_seq_length=4)
    config = {"text_config": {"sliding_window": 24}, "vision_config": TILED, "mm_tokens_per_image": 4}
    return processor, "gemma3", config | _ids(tokenizer, **{f"{name}_index": token for name, token in named.items()})


def _gemma4():
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "boa_token": "<|audio>"}
    named |= {"audio_token": "<|audio|>"}
    markup = ["<|turn>", "<|channel>", "<channel|>", "<|video|>"]
    tokenizer = _tokenizer("<turn|>", markup, **named, eoa_token="<audio|>")
    images = T.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    videos = T.Gemma4VideoProcessor(patch_size=4)
    processor = T.Gemma4Processor(T.Gemma4AudioFeatureExtractor(), images, tokenizer, videos, image_seq_length=70)
    text = {"global_head_dim": 32, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(tokenizer)}
    tower = {**TOWER, "num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 640}
    config = {"text_config": text | {"sliding_window": 128}, "vision_config": tower | {"default_output_length": 70}}
    ids = {f"{name}_id": token for name, token in named.items()}
    return processor, "gemma4", config | _ids(tokenizer, **ids, video_token_id="<|video|>", eoa_token_index="<audio|>")


def _qwen(kind, template, text, tower):
    tokenizer = _tokenizer("<|im_end|>", QWEN_TOKENS)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
    videos = (T.Qwen2VLVideoProcessor if kind is T.Qwen2_5_VLProcessor else T.Qwen3VLVideoProcessor)(**sizes)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
    rope |= {} if kind is T.Qwen2_5_VLProcessor else {"mrope_interleaved": True}
    config = {"text_config": text | {"rope_parameters": rope}, "vision_config": QWEN_TOWER | tower | {"patch_size": 4}}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = _ids(tokenizer, **dict(zip(names, QWEN_TOKENS[1:], strict=True)))
    return kind(T.Qwen2VLImageProcessor(**sizes), tokenizer, videos), template, config | ids


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer("<end_of_utterance>", ["<|im_start|>", "<fake_token_around_image>", "<image>", *tiles])
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    images = T.Idefics3ImageProcessor(size={"longest_edge": 56}, max_image_size={"longest_edge": 28})
    config = {"text_config": {"model_type": "llama"}, "vision_config": TILED, "pad_token_id": tokenizer.pad_token_id}
    processor = T.Idefics3Processor(images, tokenizer, image_seq_len=4)
    return processor, "smolvlm", config | _ids(tokenizer, image_token_id="<image>")


_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
_LINEAR |= {"linear_value_head_dim": 32}
_WINDOWS = {"fullatt_block_indexes": [1], "window_size": 16}
FAMILIES = {
    "llava": _llava,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen2_5_vl": lambda: _qwen(T.Qwen2_5_VLProcessor, "qwen2_5_vl", {}, _WINDOWS),
    "qwen3_vl": lambda: _qwen(T.Qwen3VLProcessor, "qwen3_vl", {}, {"deepstack_visual_indexes": [0, 1, 2]}),
    "qwen3_5": lambda: _qwen(T.Qwen3VLProcessor, "qwen3_5_nothink", _LINEAR, {}),
    "idefics3": _idefics3,
}


def save_vision_target(folder, family="llava", **text_changes):
    torch.manual_seed(0)
    processor, template, settings = FAMILIES[family]()
    tokenizer = processor.tokenizer
    if TEMPLATES.is_dir():
        source = (TEMPLATES / f"{template}.jinja").read_text()
    else:  # The trl that goes with our oldest libraries has none.
        source = _OF_PARTS.replace("IMAGE", processor.image_token)
    processor.chat_template = tokenizer.chat_template = re.sub(_LONG_SYSTEM_PROMPT, r"\1 '' ", source)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    settings["text_config"] = TEXT | ids | settings["text_config"] | text_changes
    model = T.AutoModelForImageTextToText.from_config(T.AutoConfig.for_model(family, **settings))
    decoder = set(model.get_decoder().parameters())
    for name, weight in model.named_parameters():
        if "norm" in name:  # So that a forgotten norm shows.
            weight.data += 0.3 * torch.randn_like(weight)
        elif weight.ndim > 1 and weight not in decoder and "lm_head" not in name:  # So that the pixels matter.
            weight.data.normal_(0, 0.1)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family == "llava":  # The hub's checkpoints have these names, and vLLM knows no others.
        weights = load_file(path := Path(folder) / "model.safetensors")
        named = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in weights.items()}
        path.write_bytes(save(named, {"format": "pt"}))
    return Path(folder)


def picture(seed, size=(40, 30), mode="RGB", kind="PNG", **options):
    """The bytes of a file of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 4), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).convert(mode).save(file, kind, **options)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*pieces):
    """A user's message of texts, and of images' bytes."""
    parts = [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": {"url": url_of(piece)}}
        for piece in pieces
    ]
    return {"role": "user", "content": parts}


def answering(text):
    return {"role": "assistant", "content": text}


def varied_chats():
    """With no image, one, and several; of odd sizes, on its side, transparent, and in a later turn."""
    sideways = Image.Exif()
    sideways[0x0112] = 6
    return [
        [asking("no image")],
        [asking(picture(1), "what is it?")],
        [asking(picture(2), "what is it?")],
        [asking("is", picture(3, (97, 13)), "like", picture(4, (17, 61)), picture(5, (5, 7)), "?")],
        [asking("read", picture(6, (75, 33), kind="JPEG", exif=sideways))],
        [asking(picture(7, (33, 33), "RGBA"), "and"), answering("so"), asking(picture(8, (201, 143), "L"), "now?")],
    ]


def conversation(record):
    return parse(Record("a test, line 1", record), set())


def chat_of(folder, **data):
    files, config = TargetFiles(TargetConfig(str(folder))), DataConfig(**data)
    images = image_format(files, config.processor_args)
    return ChatFormat(files.tokenizer, config, files.config.vocab_size, files.stop_ids(), images=images)


def load_vision_target(folder, taps):
    files = TargetFiles(TargetConfig(str(folder)))
    frozen = load_embedding_and_head(files, torch.device("cpu"))
    return loading.load_target(files, frozen, taps, images=image_format(files, {}))
