"""A chat template that shows all that a request gives it, and small logs of a harbour office's calls."""

import json
import shutil
from pathlib import Path

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.corpus.prepare import prepare_corpus
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import mark_supervised
from megatron_ext.data.reading.records import Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.files import read_json, write_json
from tests.support.targets import byte_tokenizer

INPUTS = Path(__file__).parents[1] / "unit_tests" / "data" / "inputs"
TEMPLATE = (INPUTS / "chat.jinja").read_text()
TIDE = {"name": "tide", "description": "Tide times"}
TIDE |= {"parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
QUESTION = {"role": "user", "content": "When is high tide?"}
ANSWER = {"role": "assistant", "content": "At noon."}
PROMPT = "<|turn|>user When is high tide?<|end|><|turn|>assistant "
ROW = f"{PROMPT}[[At noon.<|end|>]]"


def tokenizer_with(template=TEMPLATE):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(["<|turn|>", "<|call|>", "<think>", "</think>"], special_tokens=True)
    return tokenizer


def save_tokenizer_with_own_code(folder):
    tokenizer_with().save_pretrained(folder)
    shutil.copy(INPUTS / "tokenization_listing.py", folder)
    code = {"AutoTokenizer": [None, "tokenization_listing.ListingTokenizer"]}
    config = folder / "tokenizer_config.json"
    write_json(config, read_json(config) | {"tokenizer_class": "ListingTokenizer", "auto_map": code})


def chat_with(template=TEMPLATE, **data):
    return ChatFormat(tokenizer_with(template), DataConfig(**data))


CHAT = chat_with()


def records_in(name):
    return [json.loads(line) for line in (INPUTS / name).read_text().splitlines()]


def completion(message=ANSWER, finish_reason="stop", **choice):
    return {"model": "tiny", "choices": [{"message": message, "finish_reason": finish_reason, **choice}]}


def call(response=None, **request):
    return {"request": {"messages": [QUESTION], **request}, "response": response or completion()}


def parsed(value, **names):
    return parse(Record("a test, line 1", value, names), set())


def rows_of(value, chat=CHAT, **names):
    """Returns the record's rows as text, with what is supervised in brackets."""
    return [mark_supervised(row, chat.tokenizer) for row in chat.encode(parsed(value, **names)).examples]


def prepared(path, cache, chat=CHAT, **data):
    """Returns the corpus of a file, and its rows as text."""
    config = DataConfig(train=str(path), workers=1, **data)
    corpus = Corpus(prepare_corpus(config.train_sources(), chat, config, cache, lambda: None))
    return corpus, [mark_supervised(row, chat.tokenizer) for row in corpus]
