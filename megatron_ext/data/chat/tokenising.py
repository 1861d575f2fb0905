"""Tokenises a row piece by piece, since a server tokenises a prompt before its answer exists."""

import re
from typing import Any


class Tokeniser:
    """A tokenizer, with its added tokens: those that never merge with their neighbours."""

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
        """Text that no template has seen, with a BOS if it has none. Also says which tokens are the text's own."""
        encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, own = encoded["input_ids"], [not supplied for supplied in encoded["special_tokens_mask"]]
        doubled = len(ids) > 1 and ids[0] == ids[1] and not own[0]
        return (ids[1:], own[1:]) if doubled else (ids, own)

    def encode_apart(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text's first word."""
        for lead in ("\n", "0"):
            before, joined = self.encode(lead), self.encode(lead + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class RowBuilder:
    """A prompt's tokens, to which answers and what the server puts between them are added."""

    def __init__(self, tokeniser: Tokeniser, prompt: str, tokens: list[int] | None = None) -> None:
        """`tokens` are the prompt's, if they aren't just its text's."""
        self._tokeniser = tokeniser
        encoded = tokeniser.encode(prompt)
        self.tokens = list(encoded if tokens is None else tokens)
        self.mask = [False] * len(self.tokens)
        self._closed = False
        self._remember(prompt, encoded)

    def __len__(self) -> int:
        return len(self.tokens)

    def add_answer(self, text: str) -> None:
        if not self._add(text, supervised=True):  # Tokenised as history, it would merge with the prompt's last token.
            tokens = self._tokeniser.encode_apart(text)
            self.tokens += tokens
            self.mask += [True] * len(tokens)
            self._closed = True

    def add_prompt(self, text: str) -> bool:
        """Fails if a server that tokenises the row's text and this would not begin with the row's tokens."""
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
        """Keeps what further text may still change: all from the last added token on."""
        added = self._tokeniser.added
        last = next((index for index in reversed(range(len(tokens))) if tokens[index] in added), None)
        start = -1 if last is None else text.rfind(added[tokens[last]])
        self._tail, self._tail_tokens = (text, tokens) if start < 0 else (text[start:], tokens[last:])
