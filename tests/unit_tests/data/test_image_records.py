"""Records with images: their shapes, what they may reach, and what the corpus keeps of them."""

import base64
import io
import json
import threading
import tracemalloc
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import numpy as np
import pyarrow
import pytest
from PIL import Image, ImageFile
from pyarrow import parquet

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.corpus.held_out import read_held_out
from megatron_ext.data.corpus.prepare import prepare_corpus
from megatron_ext.data.corpus.split import Split, beginnings_of
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import mark_supervised
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.data.reading.shapes import record_of
from megatron_ext.errors import UserError
from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from tests.support.ranks import ROOT
from tests.support.targets import byte_tokenizer, write_lines
from tests.support.templates import CHATML
from tests.support.vision import (
    answering,
    asking,
    chat_of,
    conversation,
    picture,
    save_vision_target,
    url_of,
    varied_chats,
)

PNG, OTHER = picture(1), picture(2)
BASE64, TEXT, FISH = base64.b64encode(PNG).decode(), {"type": "text", "text": "what?"}, answering("a fish")
EXPECTED = [asking(PNG, "what?"), FISH]
CLAUDE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}


def showing(part):
    return {"messages": [{"role": "user", "content": [part, TEXT]}, FISH]}


def at(address):
    return showing({"type": "image_url", "image_url": {"url": str(address)}})


def llava(text="<image>\nwhat?", **fields):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "a fish"}], **fields}


def read(path, **data):
    return list(read_conversations([Source(str(path))], DataConfig(**data), lambda found: found))


@pytest.fixture
def folder(tmp_path):
    """The data's, with an image in it and one beside it."""
    (tmp_path / "data" / "in side").mkdir(parents=True)
    (tmp_path / "data" / "in side" / "a.png").write_bytes(PNG)
    (tmp_path / "outside.png").write_bytes(PNG)
    return tmp_path / "data"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_vision_target(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def prepared(path, target, cache, **data):
    config, chat = DataConfig(workers=2, **data), chat_of(target, **data)
    return Corpus(prepare_corpus([Source(str(path))], chat, config, cache, lambda: None))


SHAPES = {
    "OpenAI's data: URL": at(url_of(PNG)),
    "a wrong media type, and wrapped lines": at(f"data:image/jpeg;base64,{base64.encodebytes(PNG).decode()}"),
    "a path": at("in side/a.png"),
    "a bare URL": showing({"type": "image_url", "image_url": url_of(PNG)}),
    "Responses": {
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url_of(PNG)}, TEXT]}],
        "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a fish"}]}],
    },
    "Anthropic": {"request": {"messages": showing(CLAUDE)["messages"][:1]}, "response": FISH},
    "LLaVA": llava(image="in side/a.png"),
    "LLaVA without a mark": llava("what?", image="in side/a.png"),
    "TRL": showing({"type": "image", "text": None}) | {"images": ["in side/a.png"]},
    "Qwen": showing({"type": "image", "image": "in side/a.png"}),
    "Ollama": {"messages": [{"role": "user", "content": "what?", "images": [BASE64]}, FISH]},
    "a question and its answer": {"question": "what?", "answer": "a fish", "image": "in side/a.png"},
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_gives_the_same_conversation(name, folder, log):
    (found,) = read(write_lines(folder / "a.jsonl", [SHAPES[name]]))
    assert found.messages == EXPECTED
    assert "Ignored" not in log.text


@pytest.mark.parametrize("cell", [PNG, {"bytes": PNG, "path": "gone.png"}], ids=["bytes", "struct"])
def test_a_parquet_column_of_images(cell, folder):
    rows = [llava(images=[cell]), llava("what?", images=[])]
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    with_image, without = read(folder / "a.parquet", max_record_chars=200)
    assert with_image.messages == EXPECTED
    assert without.messages[0]["content"] == "what?"


def test_datasets_opens_no_path_for_us(folder, tmp_path):
    def saved(name, cell):
        table = datasets.Dataset.from_list([llava(images=[cell])])
        table = table.cast_column("images", datasets.List(datasets.Image()))
        with pyarrow.ipc.new_stream(folder / name, table.data.table.schema) as file:
            file.write_table(table.data.table)
        return folder / name

    assert read(saved("a.arrow", {"bytes": PNG, "path": None}))[0].messages == EXPECTED
    with pytest.raises(UserError, match=r"row 1: .* outside the data file's folder"):
        read(saved("b.arrow", {"bytes": None, "path": str(tmp_path / "outside.png")}))


def test_marks_place_several_images_and_a_tools_image_follows_its_result():
    found = conversation(llava("is <image> like\n<image>", image=[url_of(PNG), url_of(OTHER)]))
    assert found.messages[0] == asking("is ", PNG, " like", OTHER)
    result = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, CLAUDE]}
    found = conversation({"messages": [{"role": "user", "content": [result]}]})
    assert found.messages == [{"role": "tool", "content": "what?", "tool_call_id": "1"}, asking(PNG)]


BROKEN = {
    "is missing from": at("gone.png"),
    r"is damaged \(image file is truncated": at(url_of(picture(1, (300, 300), kind="JPEG")[:-900])),
    "is none of PNG": at("a.jsonl"),
    "base64 is damaged": at("data:image/png;base64,@@@@"),
    "begins with s3:": at("s3://bucket/a.png"),
    "can't be looked for": at("a\0.png"),
    "places for 2 images, and it has 1": llava("<image><image>", image="in side/a.png"),
    "places for 1 images, and it has 0": showing({"type": "image"}),
    "file_id": showing({"type": "input_image", "file_id": "file-1"}),
    "an answer has an image": {"messages": [asking("draw"), {"role": "assistant", "content": [CLAUDE]}]},
    "no user's message": {"text": "a caption", "image": "in side/a.png"},
    "'input_audio', and only text and images": showing({"type": "input_audio", "input_audio": {"data": "AA=="}}),
    "'video_url', and only text and images": showing({"type": "video_url", "video_url": {"url": "a.mp4"}}),
    "it has video": llava(video="a.mp4"),
    "it has audio": at("data:audio/wav;base64,AA=="),
    "a record may have 500": llava("what?", images=["in side/a.png"] * 501),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_record_is_named_by_file_and_line_and_can_be_skipped(problem, folder):
    path = write_lines(folder / "a.jsonl", [at("in side/a.png"), BROKEN[problem]])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{problem}"):
        read(path)
    assert len(read(path, on_bad_record="skip")) == 1


@pytest.mark.parametrize("address", ["../outside.png", "{0}/outside.png", "file://{0}/outside.png", "link.png"])
def test_a_file_outside_the_folder_is_read_only_if_allowed(address, folder, tmp_path):
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    path = write_lines(folder / "a.jsonl", [at(address.format(tmp_path))])
    with pytest.raises(UserError, match=r"outside the data file's folder.*data\.image_folders") as there:
        read(path)
    assert read(path, image_folders=str(tmp_path))[0].messages == EXPECTED
    (tmp_path / "outside.png").unlink()
    with pytest.raises(UserError) as gone:
        read(path)
    assert str(gone.value) == str(there.value)


def test_a_relative_path_is_also_tried_in_the_allowed_folders(folder):
    path = write_lines(folder / "a.jsonl", [llava(image="a.png")])
    assert read(path, image_folders=[str(folder / "in side")])[0].messages == EXPECTED


@contextmanager
def web_server():
    """Yields its address, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/moved": 302, "/a.png": 200}.get(self.path, 404))
            self.send_header("Location", f"http://localhost:{server.server_port}/a.png")
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def test_an_address_is_fetched_only_from_an_allowed_host(folder):
    with web_server() as (url, asked):

        def fetch(path, **data):
            return read(write_lines(folder / "a.jsonl", [at(url + path)]), **data)[0].messages

        with pytest.raises(UserError, match=r"line 1: an image is at 127\.0\.0\.1.*data\.image_hosts"):
            fetch("/a.png")
        assert asked == []
        with pytest.raises(UserError, match="an image is at localhost"):
            fetch("/moved", image_hosts="127.0.0.1")
        assert asked == ["/moved"]
        assert fetch("/a.png", image_hosts="127.0.0.1") == EXPECTED
        assert fetch("/moved", image_hosts=["127.0.0.1", "localhost"]) == EXPECTED
        with pytest.raises(UserError, match="max_image_bytes=50"):
            fetch("/a.png", image_hosts="127.0.0.1", max_image_bytes=50)
        with pytest.raises(UserError, match="HTTP 404") as error:
            fetch("/gone.png?signature=secret", image_hosts="127.0.0.1")
        assert "secret" not in str(error.value)


@pytest.mark.parametrize("address", ["in side/a.png", url_of(PNG)], ids=["file", "inline"])
@pytest.mark.parametrize(("key", "fitting"), [("max_image_bytes", len(PNG)), ("max_image_pixels", 40 * 30)])
def test_an_image_past_a_limit_is_not_decoded(address, key, fitting, folder, monkeypatch):
    path = write_lines(folder / "a.jsonl", [at(address)])
    assert read(path, **{key: fitting})
    monkeypatch.setattr("megatron_ext.data.reading.image_files._known", {})
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(UserError, match=f"data.{key}={fitting - 1}"):
        read(path, **{key: fitting - 1})


@pytest.mark.parametrize("as_array", [False, True])
def test_only_text_counts_towards_the_limit_on_a_record(as_array, folder):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)).save(file, "PNG")
    big = file.getvalue()
    wordy = {"messages": [asking(big, "x" * 400), FISH]}
    records = [at(url_of(big)), wordy, at(url_of(big))]
    path = write_lines(folder / "a.json", [records] if as_array else records)
    found = read(path, max_record_chars=300, on_bad_record="skip")
    assert [one.messages for one in found] == [[asking(big, "what?"), FISH]] * 2


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '"just a string"'}}
IDS = {"prompt_token_ids": [1, 2], "token_ids": [3], "finish_reason": "length"}
RECORDS = [
    SHAPES["Anthropic"],
    {"text": "plain", "source": "web"},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
    {"turns": ["one", "two"], "system": "be brief", "image": url_of(PNG)},
    {"request": {"prompt": "raw"}, "response": {"choices": [{"text": "on", "finish_reason": "length"}]}},
    {
        "messages": [
            asking("a", "b"),
            {"role": "assistant", "tool_calls": [CALL], "weight": 0, "regenerated": {"tool_calls": [CALL], **IDS}},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
            {**FISH, "reasoning": "hm", **IDS},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "chat_template_kwargs": {"enable_thinking": False},
        "reasoning_effort": "low",
    },
]


@pytest.mark.parametrize("record", RECORDS)
def test_a_conversation_is_read_back_from_its_record(record):
    parsed = conversation(record)
    assert vars(conversation(json.loads(json.dumps(record_of(parsed))))) == vars(parsed)


def test_a_target_of_text_refuses_an_image():
    with pytest.raises(UserError, match="the target reads only text"):
        ChatFormat(byte_tokenizer(), DataConfig()).encode(conversation({"messages": EXPECTED}))


def test_text_that_spells_the_placeholder_is_refused(target):
    with pytest.raises(UserError, match=r"has 1 images, and its prompt has <\|image_pad\|> 2 times"):
        chat_of(target).encode(conversation({"messages": [asking(PNG, "<|image_pad|>"), FISH]}))


def test_a_template_of_strings_gets_the_images_first_as_in_vllm(target, tmp_path):
    (tmp_path / "own.jinja").write_text(CHATML)
    chat = chat_of(target, chat_template=str(tmp_path / "own.jinja"))
    (row,) = chat.encode(conversation({"messages": [asking("what?", PNG), FISH]})).examples
    assert "user\n<20 image tokens>\nwhat?<|im_end|>" in mark_supervised(row, chat.tokenizer)


def test_the_corpus_has_each_rows_images_and_no_longer_needs_their_source(target, folder, tmp_path):
    records = [{"messages": [*chat, FISH]} for chat in varied_chats()]
    corpus, chat = prepared(write_lines(folder / "a.jsonl", records), target, tmp_path / "cache"), chat_of(target)
    (folder / "a.jsonl").unlink()
    for row, record in zip(corpus, records, strict=True):
        (expected,) = chat.encode(conversation(record)).examples
        assert row.images == expected.images
        assert [image.read() for image in row.images] == [image.read() for image in expected.images]
    assert [len(row.images) for row in corpus] == [0, 1, 1, 3, 1, 2]

    next((corpus.folder / "images").glob(f"*/{corpus[1].images[0].digest}")).write_bytes(OTHER)
    with pytest.raises(UserError, match="is damaged or gone"):
        corpus[1].images[0].read()
    index = corpus.folder / "images.bin"
    index.write_bytes(index.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"images\.bin is damaged"):
        Corpus(corpus.folder)


def test_a_row_that_is_cut_before_an_image_does_without_it(target):
    record, chat = conversation({"messages": [*varied_chats()[-1], FISH]}), chat_of(target)
    second = chat.encode(record).examples[0].images[1]
    assert [len(row.images) for row in chat.encode(record, second.start + 2).examples] == [1]


def test_another_image_or_processor_makes_another_corpus(target, folder, tmp_path):
    path, cache = write_lines(folder / "a.jsonl", [llava(image="in side/a.png")]), tmp_path / "cache"
    first = prepared(path, target, cache)
    (folder / "in side" / "a.png").touch()
    assert prepared(path, target, cache).folder == first.folder
    blurred = prepared(path, target, cache, processor_args={"resample": 2})
    (folder / "in side" / "a.png").write_bytes(OTHER)
    corpora = [first, blurred, prepared(path, target, cache)]
    assert len({corpus[0].tokens.tobytes() for corpus in corpora}) == 1
    assert len({corpus.manifest.fingerprint for corpus in corpora}) == 3


def test_an_unknown_argument_of_the_processor_is_refused(target):
    with pytest.raises(UserError, match=r"data\.processor_args has \['max_pixel'\]"):
        chat_of(target, processor_args={"max_pixel": 1}).encode(conversation({"messages": EXPECTED}))


def test_stored_ids_must_have_the_processors_tokens_for_each_image(target):
    chat = chat_of(target)

    def stored(**processor_args):
        prompt = chat_of(target, processor_args=processor_args).prompt(conversation({"messages": EXPECTED}))
        answer = {**FISH, "prompt_token_ids": prompt, "token_ids": chat.tokeniser.encode("a fish")}
        return conversation({"messages": [EXPECTED[0], answer]})

    assert chat.encode(stored()).examples[0].images == prompt_of(chat, stored()).images
    for least, most in [(64, 256), (4096, 8192)]:
        with pytest.raises(UserError, match=r"other tokens.*data\.processor_args"):
            chat.encode(stored(size={"shortest_edge": least, "longest_edge": most}))


def test_an_image_tells_prompts_apart_in_holding_out_and_in_the_test_for_repeats(target, folder, tmp_path):
    records = [{"messages": [asking(picture(seed), "what?"), FISH]} for seed in range(12)]
    corpus = prepared(write_lines(folder / "a.jsonl", records), target, tmp_path / "cache", held_out=0.4)
    chat, trained = chat_of(target), TrainedPrompts.of(corpus, "")
    prompts = [prompt_of(chat, conversation(record)) for record in records]
    is_trained = [not Split(0.4).holds_out(beginnings_of(conversation(record))) for record in records]
    assert 2 < sum(is_trained) < 10
    assert [prompt.key in trained for prompt in prompts] == is_trained
    held_out = [prompt.images[0].read() for prompt in read_held_out(corpus.folder)]
    assert held_out == [picture(seed) for seed in range(12) if not is_trained[seed]]


def test_a_stored_corpus_with_images_opens_whole():
    corpus = Corpus(ROOT / "tests" / "stored" / "v4_images")
    assert corpus.manifest.version == 4
    assert [len(row.images) for row in corpus] == [0, 1, 1, 3, 1, 2]
    sizes = [Image.open(io.BytesIO(image.read())).size for image in corpus[3].images]
    assert sizes == [(97, 13), (17, 61), (5, 7)]
    assert [image.length for image in corpus[1].images] == [20]
    assert any(prompt.images and prompt.images[0].read() for prompt in read_held_out(corpus.folder))


def test_memory_does_not_grow_with_the_images(target, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.data.corpus.prepare._BLOCK_BYTES", 1 << 20)
    images = (picture(seed, (250, 250), kind="BMP") for seed in range(200))
    path = write_lines(folder / "a.jsonl", [at(url_of(image)) for image in images])
    chat, config = chat_of(target), DataConfig(workers=1)
    chat.encode(conversation({"messages": EXPECTED}))
    tracemalloc.start()
    try:
        corpus = Corpus(prepare_corpus([Source(str(path))], chat, config, tmp_path / "cache", lambda: None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert corpus.manifest.images == 200
    assert peak < path.stat().st_size / 2
