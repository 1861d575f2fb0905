"""Tokenises a row piece by piece, since a server tokenises a prompt before its answer exists."""

import re
from typing import Any


class Tokeniser:
    """Wraps a tokenizer, and knows its added tokens, which never merge with their neighbours."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.added: dict[int, str] = {
            index: text for text, index in tokenizer.get_added_vocab().items() if text.strip()
        }
        longest_first = sorted(self.added.values(), key=len, reverse=True)
        self.added_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_document(self, text: str) -> tuple[list[int], list[bool]]:
        """Encodes raw text, adding a BOS token unless the text has one.

        Also returns which tokens came from the text itself.
        """
        encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, own = encoded["input_ids"], [not supplied for supplied in encoded["special_tokens_mask"]]
        doubled = len(ids) > 1 and ids[0] == ids[1] and not own[0]
        return (ids[1:], own[1:]) if doubled else (ids, own)

    def encode_apart(self, text: str) -> list[int]:
        """Encodes text without the space that SentencePiece puts before the first word."""
        for lead in ("\n", "0"):
            before, joined = self.encode(lead), self.encode(lead + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class RowBuilder:
    """Builds a row from a prompt's tokens, by appending answers and the prompt text between them."""

    def __init__(self, tokeniser: Tokeniser, prompt: str, tokens: list[int] | None = None) -> None:
        """`tokens` gives the prompt's tokens, if they differ from the plain encoding of its text."""
        self._tokeniser = tokeniser
        encoded = tokeniser.encode(prompt)
        self.tokens = list(encoded if tokens is None else tokens)
        self.mask = [False] * len(self.tokens)
        self._closed = False
        self._remember(prompt, encoded)

    def __len__(self) -> int:
        return len(self.tokens)

    def add_answer(self, text: str) -> None:
        # Tokenised together, the answer would merge with the prompt's last token.
        if not self._add(text, supervised=True):
            tokens = self._tokeniser.encode_apart(text)
            self.tokens += tokens
            self.mask += [True] * len(tokens)
            self._closed = True

    def add_prompt(self, text: str) -> bool:
        """Appends prompt text. Returns False if a server that tokenised the row's text with this added would not get
        the row's tokens as a prefix.
        """
        return not self._closed and self._add(text, supervised=False)

    def _add(self, text: str, supervised: bool) -> bool:
        tokens, known = self._tokeniser.encode(self._tail + text), len(self._tail_tokens)
        if tokens[:known] != self._tail_tokens:
            return False
        self.tokens += tokens[known:]
        self.mask += [supervised] * (len(tokens) - known)
        self._remember(self._tail + text, tokens)
        return True

    def _remember(self, text: str, tokens: list[int]) -> None:
        """Stores the tail that further text may still retokenise, which is everything from the last added token on."""
        added = self._tokeniser.added
        last = next((index for index in reversed(range(len(tokens))) if tokens[index] in added), None)
        start = -1 if last is None else text.rfind(added[tokens[last]])
        self._tail, self._tail_tokens = (text, tokens) if start < 0 else (text[start:], tokens[last:])
