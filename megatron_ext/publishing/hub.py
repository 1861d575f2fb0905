"""Uploads an exported draft to the Hugging Face hub. It overwrites only an unchanged draft that we pushed.

A pushed card ends with a seal, which is a digest of the card's text and the draft's other files. Any run, on any
machine, can check it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import digest, file_digest
from megatron_ext.monitoring.progress import progress

_CARD, _SEALED_FILES = "README.md", ("config.json", "model.safetensors")
_SEAL = "\n<!-- megatron-eagle seal 1: "


@dataclass(frozen=True)
class Repository:
    """A hub repository that is safe to push to, with its commit at the time of that check."""

    name: str
    private: bool
    commit: str | None

    @classmethod
    def checked(cls, name: str, private: bool) -> "Repository":
        require(
            get_token(), "export.push_to needs a token that may write to the hub. Run `hf auth login`, or set HF_TOKEN."
        )
        api = HfApi()
        with _explaining(f"{name} can't be read"):
            try:
                found = api.model_info(name, files_metadata=True)
            except HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return cls(name, private, None)
                raise
            require(
                found.private or not private,
                f"{name} is public. Set export.private=false to push there, or name another repository.",
            )
            digests = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in found.siblings or []}
            in_the_way = sorted(filter(_is_model_file, digests))
            is_ours = in_the_way == [_CARD, *_SEALED_FILES] and _is_sealed(api, name, found.sha, digests)
        require(
            is_ours or not in_the_way,
            f"{name} holds another model, or a draft that has been changed since it was pushed ({in_the_way[:3]}). "
            "Name a new repository, or delete those files there.",
        )
        return cls(name, private, found.sha)

    @progress("uploading the draft")
    def push(self, folder: Path, message: str) -> str:
        """Uploads the draft's own three files and no others. Returns the repository's address."""
        api = HfApi()
        with _explaining(f"The draft is whole in {folder}, but the push to {self.name} failed"):
            files = [CommitOperationAdd(name, folder / name) for name in (_CARD, *_SEALED_FILES)]
            address = api.create_repo(self.name, private=self.private, exist_ok=self.commit is not None)
            api.create_commit(self.name, files, commit_message=message, parent_commit=self.commit)
        return str(address)


def sealed(card: str, folder: Path) -> str:
    """Returns the card with the seal for the draft in `folder`, ready to push."""
    return _with_seal(card, [file_digest(folder / name) for name in _SEALED_FILES])


def _with_seal(card: str, digests: list[str]) -> str:
    return f"{card}{_SEAL}{digest([card, digests])} -->\n"


def _is_sealed(api: HfApi, repository: str, commit: str | None, digests: dict[str, str | None]) -> bool:
    """Returns whether the repository's card has a valid seal.

    The hub reports a large file's SHA-256, and a small file is downloaded.
    """
    with TemporaryDirectory() as scratch:

        def download(name: str) -> Path:
            return Path(api.hf_hub_download(repository, name, revision=commit, cache_dir=scratch))

        card = download(_CARD).read_bytes().decode(errors="replace")
        if _SEAL not in card:
            return False
        found = [digests[name] or file_digest(download(name)) for name in _SEALED_FILES]
    return card == _with_seal(card.rpartition(_SEAL)[0], found)


def _is_model_file(name: str) -> bool:
    is_weights = name.endswith((".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx"))
    return is_weights or name.startswith("tokenizer") or name in (_CARD, *_SEALED_FILES)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    # The library's HTTP client and its Xet uploader raise errors with no narrower base class.
    except Exception as error:
        raise UserError(
            f"{what}: {one_line(error)} Check the connection, and that the token may write there. "
            "The same command tries again."
        ) from error
