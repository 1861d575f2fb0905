"""Uploads an exported draft to the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_token

from megatron_ext.errors import UserError, one_line, require


def require_token() -> None:
    require(
        get_token(),
        "export.push_to needs a token that may write to the hub. Run `hf auth login`, or set HF_TOKEN.",
    )


def push(folder: Path, repository: str, private: bool, message: str) -> str:
    """Returns the repository's address."""
    api = HfApi()
    try:
        address = api.create_repo(repository, private=private, exist_ok=True)
        found = api.model_info(repository)
        require(
            found.private or not private,
            f"{repository} is public. Set export.private=false to push there, or name another repository.",
        )
        names = {file.rfilename for file in found.siblings or []}
        other = sorted(name for name in names if _is_of_a_model(name) and not (folder / name).exists())
        require(not other, f"{repository} holds another model ({other[:3]}), which this would spoil. Name a new one.")
        api.upload_folder(repo_id=repository, folder_path=folder, commit_message=message)
    except UserError:
        raise
    except Exception as error:  # The library's HTTP client and its Xet uploader raise errors with no narrower base.
        raise UserError(
            f"The draft is whole in {folder}, but the push to {repository} failed: {one_line(error)} "
            "Check the connection, and that the token may write there. The same command tries again."
        ) from error
    return str(address)


def _is_of_a_model(name: str) -> bool:
    return name.endswith((".safetensors", ".bin")) or name.startswith("tokenizer")
