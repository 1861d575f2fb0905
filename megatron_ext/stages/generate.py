"""Has the target write conversations to train on."""

from pathlib import Path

from megatron_ext.run.data_limits import resolve_data
from megatron_ext.run.generation import generate_conversations
from megatron_ext.run.session import Session


def generate(session: Session) -> Path:
    """Returns the file of conversations."""
    return generate_conversations(resolve_data(session))
