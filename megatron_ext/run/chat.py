"""The target's chat format, as a run sees it."""

from datetime import date

from megatron_ext.config import Config
from megatron_ext.data.chat.templating import ChatFormat, chat_template
from megatron_ext.errors import UserError
from megatron_ext.files import read_json, require_version, write_json
from megatron_ext.run.folder import DATE, RunFolder
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.processor import image_format

FORMAT_VERSION = 1


def chat_format(config: Config, files: TargetFiles) -> ChatFormat:
    if files.tokenizer.chat_template is None and (path := files.folder / "chat_template.json").is_file():
        files.tokenizer.chat_template = read_json(path).get("chat_template")  # Where older processors keep it.
    dated = "strftime_now" in str(chat_template(files.tokenizer, config.data))
    today = _first_day(config) if dated else None
    images = image_format(files, config.data.processor_args)
    return ChatFormat(
        files.tokenizer, config.data, files.config.vocab_size, files.stop_ids(), today, files.context_length, images
    )


def _first_day(config: Config) -> date:
    """Returns the day on which the run began. A later date would change every prompt, and the run couldn't resume."""
    path = RunFolder(config.folder) / DATE
    if not path.exists():
        if config.dry_run:
            return date.today()
        write_json(path, {"version": FORMAT_VERSION, "date": date.today().isoformat()})
    try:
        stored = read_json(path)
        require_version(stored["version"], FORMAT_VERSION, path)
        return date.fromisoformat(stored["date"])
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f'{path} is damaged. Give it the day on which the run began, as {{"version": 1, "date": "2026-01-31"}}.'
        ) from error
