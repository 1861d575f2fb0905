"""Targets that take images, against transformers' own processor and model, one prompt at a time."""

import base64
import io

import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.target.decoding import Request, Sampling, choose_decoding, completions
from tests.support.drafts import relative_error
from tests.support.speculation import answer_length
from tests.support.vision import FAMILIES, chat_of, conversation, load_vision_target, save_vision_target, varied_chats

TARGETS = {family: (family, {}) for family in FAMILIES}
TARGETS["gemma4 that looks both ways"] = ("gemma4", {"use_bidirectional_attention": "vision"})


def on_white(url):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def own_inputs(processor, messages):
    def parts(content):
        given = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [p if "text" in p else {"type": "image", "image": on_white(p["image_url"]["url"])} for p in given]

    chat = [{"role": message["role"], "content": parts(message["content"])} for message in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chat, **options)


@pytest.mark.parametrize("name", TARGETS)
@torch.no_grad()
def test_tokens_states_and_answers_are_the_models_own(name, tmp_path):
    folder = save_vision_target(tmp_path, TARGETS[name][0], **TARGETS[name][1])
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    chat, target = chat_of(folder), load_vision_target(folder, [0, 2])
    prompts = [prompt_of(chat, conversation({"messages": messages})) for messages in varied_chats()[:-1]]
    prompts.append(prompt_of(chat, conversation({"messages": [*varied_chats()[-1], varied_chats()[-1][1]]}), last=True))
    inputs = [own_inputs(processor, messages) for messages in varied_chats()]
    tokens, images = [prompt.tokens for prompt in prompts], [prompt.images for prompt in prompts]
    assert tokens == [one["input_ids"][0].tolist() for one in inputs]
    assert list(map(len, images)) == [0, 1, 1, 3, 1, 2]

    lengths = list(map(len, tokens))
    states = target.read(torch.tensor([token for one in tokens for token in one]), lengths, images)
    logits = target.head.logits(states.final).split(lengths)
    for found, one in zip(logits, inputs, strict=True):
        assert relative_error(found, model(**one, use_cache=False).logits[0]) < 1e-4
    assert tokens[1] == tokens[2]
    assert relative_error(logits[1][-1], logits[2][-1]) > 1e-3

    # A random model writes images' tokens too, and the rows leave the batch at different steps.
    plain = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    expected = [model.generate(**one, **plain)[0, -4:].tolist() for one in inputs]
    sampling = Sampling(4, {expected[0][0], expected[3][1]})
    requests = [Request(index, tokens[index], sampling, 0, images[index], with_states=True) for index in range(6)]
    assert choose_decoding(target, 0).paged
    for done in completions(target, requests):
        index, text = done.request.index, [*done.request.prompt, *done.tokens]
        assert done.tokens == expected[index][: answer_length(sampling, expected[index])]
        read = target.read(torch.tensor(text), [len(text)], [images[index]])
        assert relative_error(done.states.aux_hidden_states, read.aux_hidden_states) < 1e-4
        assert relative_error(done.states.final, read.final) < 1e-4


def test_an_images_token_in_an_answer_is_read_as_text(tmp_path):
    folder = save_vision_target(tmp_path, "qwen3_vl")
    target = load_vision_target(folder, [0])
    prompt = prompt_of(chat_of(folder), conversation({"messages": varied_chats()[1]}))
    stray = target.model.config.image_token_id
    states = target.read(torch.tensor([*prompt.tokens, stray, 5]), [len(prompt.tokens) + 2], [prompt.images])
    assert torch.equal(states.aux_hidden_states[-2], target.embedding[stray])
    assert not torch.equal(states.aux_hidden_states[prompt.images[0].start], target.embedding[stray])
