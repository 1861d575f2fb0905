"""Reads the YAML files in `--config-dir`, and keeps the values of text keys exactly as they were typed."""

import re
from collections.abc import Collection, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from megatron_ext.config import Config

_PACKAGE = re.compile(r"^(?:--- +)?(#\s*@package\b.*)", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_MAPPINGS_OF_TEXT = ("options", "fields")


def text_keys(section: Any = Config, prefix: str = "") -> Iterator[str]:
    for name, kind in section.__annotations__.items():
        if is_dataclass(kind):
            yield from text_keys(kind, f"{prefix}{name}.")
        elif kind in (str, str | None):
            yield prefix + name


class UserConfigs(FileConfigSource):
    """A folder of config groups. `time: 4:00:00` is read as text, and `# @package` may follow `---` or a comment."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path) / self._normalize_file_name(config_path)
        with path.open(encoding="utf-8-sig") as file:
            header = self._get_header_dict("".join(_PACKAGE.findall(file.read())[:1]))
            file.seek(0)
            document = yaml.compose(file, yaml.SafeLoader)
        _quote_text(document, {key.rpartition(".")[2] for key in text_keys()})
        config = OmegaConf.create(yaml.serialize(document) if document else {})
        return ConfigResult(self.provider, self.full_path(), config, header)


def _quote_text(node: yaml.Node, names: Collection[str], all_text: bool = False) -> None:
    """Quotes the values of text keys, because YAML would read 4:00:00 as 14400, 0123 as 83 and 1.10 as 1.1."""
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        name = str(key.value)
        if isinstance(value, yaml.ScalarNode):
            is_flag = all_text and value.tag == f"{_TAG}bool"  # An example is `exclusive: true`.
            if (all_text or name in names) and value.tag != f"{_TAG}null" and not is_flag:
                value.tag, value.style = f"{_TAG}str", '"'
        elif name != "template_args":
            _quote_text(value, names, name in _MAPPINGS_OF_TEXT)
