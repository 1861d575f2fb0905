"""Each recipe's `--help` fits a screen, and lists keys that exist."""

import sys
from fnmatch import filter as matching

import pytest
from megatron_ext.recipes import cli
from megatron_ext.recipes.key_help import PATTERNS, keys_read_by
from megatron_ext.recipes.launch import parse_arguments
from megatron_ext.recipes.overrides import settings

KEYS = [key for key, _ in settings()]


@pytest.mark.parametrize("name", [name for name in cli.COMMANDS if name != "gpu_report"])
def test_help_fits_a_screen_and_lists_the_keys_of_its_recipe(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit):
        parse_arguments(name, "A description of one line.")
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 42
    assert max(map(len, shown.splitlines())) <= 100
    assert {key.split(".", 1)[-1] for key in keys_read_by(name)} <= set(shown.split())
    assert ("push_to" in shown) == (name == "export")


def test_every_key_is_in_some_help_and_every_pattern_names_a_key():
    assert {key for name in PATTERNS for key in keys_read_by(name)} == set(KEYS)
    assert [word for patterns in PATTERNS.values() for word in patterns.split() if not matching(KEYS, word)] == []
