"""Hidden states that generation computed anyway, kept until the feature cache takes them over."""

import hashlib
import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from megatron_ext.data.chat.images import Images, keyed
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.errors import require
from megatron_ext.features.batch import Features, lay_out
from megatron_ext.features.checked import load_checked, save_checked
from megatron_ext.features.source import FeatureSource, read
from megatron_ext.files import gigabytes, remove
from megatron_ext.target.embedding_and_head import Head
from megatron_ext.target.model import States

logger = logging.getLogger(__name__)

_SPARE_BYTES = 2 << 30
_UNKNOWN = -1


class Captured:
    """A folder with one file of states for each answered conversation, named by the key that training looks up."""

    def __init__(self, folder: Path, max_length: int) -> None:
        self.folder, self._max_length, self.has_room = folder, max_length, True

    def add(
        self, tokens: Sequence[int], states: States, earlier: Sequence[int] = (), greedy: int = 0, images: Images = ()
    ) -> None:
        """Stores a conversation's states.

        `earlier` is the conversation as of its previous answer. If it has only grown since, the new file replaces the
        old one. The last `greedy` tokens were each the head's top token, so the head needn't find those again.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.has_room and (free := shutil.disk_usage(self.folder).free) < _SPARE_BYTES:
            logger.warning("Only %s is free at %s, so no more features are captured.", gigabytes(free), self.folder)
            self.has_room = False
        if not self.has_room:
            return
        key = keyed(tokens, images)
        path, kept = self._path(key), slice(self._max_length)
        top = torch.tensor([*[_UNKNOWN] * (len(tokens) - greedy - 1), *tokens[len(tokens) - greedy :], _UNKNOWN])
        save_checked(path, {"taps": states.aux_hidden_states[kept], "final": states.final[kept], "top": top[kept]})
        if earlier and tokens[: len(earlier)] == earlier and (shorter := self._path(key[: len(earlier)])) != path:
            shorter.unlink(missing_ok=True)

    def features(
        self, corpus: Corpus, conversations: Sequence[int], head: Head, target: FeatureSource | None
    ) -> Features | None:
        """Returns the conversations' features.

        Those that weren't captured come from the `target`, which is called exactly once, even if there are none.
        """
        device = head.weight.device
        sought = conversations if self.folder.exists() else []
        found = {index: states for index in sought if (states := self._get(corpus[index].key))}
        lacking = [index for index in conversations if index not in found]
        require(target or not lacking, f"Files vanished from {self.folder}. Run the same command again.")
        if target:
            batch = read(target, corpus, lacking, device)
            fresh = batch.target_states
            if not found:
                return fresh if lacking else None
            pieces = map(Features, *(part.cpu().split(batch.lengths) for part in fresh.as_stored().values()))
            found |= dict(zip(lacking, pieces, strict=bool(lacking)))
        if not found:
            return None
        aux_hidden_states, final, top = Features.joined([found[index] for index in conversations]).as_stored().values()
        supervised = lay_out([corpus[index] for index in conversations]).supervised
        is_unknown = top[supervised] == _UNKNOWN
        features = Features.of(States(aux_hidden_states, final.to(device)), head, supervised[is_unknown].to(device))
        features.top[supervised[~is_unknown]] = top[supervised[~is_unknown]].to(device)
        return features

    def survey(self, conversations: Iterable[np.ndarray]) -> tuple[bool, set[Path]]:
        """Returns whether all the conversations were captured, and the files that several of them need."""
        present = set(self.folder.glob("*.safetensors"))
        if not present:
            return False, set()
        needed = Counter(map(self._path, conversations))
        return present.issuperset(needed), {path for path, count in needed.items() if count > 1}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))

    def discard(self, conversations: Iterable[np.ndarray], but: set[Path]) -> None:
        for path in set(map(self._path, conversations if self.folder.exists() else [])) - but:
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        remove(self.folder)

    def _get(self, key: np.ndarray) -> Features | None:
        path = self._path(key)
        return Features.of_stored(load_checked(path)) if path.exists() else None

    def _path(self, key: np.ndarray) -> Path:
        name = hashlib.sha256(np.asarray(key[: self._max_length], "<i4").tobytes()).hexdigest()[:32]
        return self.folder / f"{name}.safetensors"
