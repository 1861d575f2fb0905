"""Logged requests as they were served, for `measure_speedup` to send again."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.data.corpus.held_out import draw_of
from megatron_ext.data.reading.calls import read_call
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.data.reading.skipped import Skipped
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.errors import require
from megatron_ext.evaluation.prompts import Prompt, Selection, answerable, images_folder, prompt_of
from megatron_ext.evaluation.unseen import choose_prompts, trained_before
from megatron_ext.generation.sampling import default_temperature
from megatron_ext.parallel.world import Poll
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.logs import Logs
from megatron_ext.run.data_limits import HELD_OUT
from megatron_ext.run.session import Session

_MOST_CONVERSATIONS = 512


def logged_requests(session: Session, draft: str) -> tuple[Selection, list[float]]:
    """Every call of some unseen conversations, with its temperature. A conversation's calls follow one another."""
    config, context = session.config, session.chat.context_length
    chats = session.world.by_leader(lambda poll: _latest_chats(session, poll))
    require(chats, "No conversation in the logs is held out. Give more logs as data.train, or other ones as data.eval.")
    temperatures = {id(prompt): temperature for chat in chats for prompt, temperature in chat}
    prompts = answerable([prompt for chat in chats for prompt, _ in chat], context, config.eval)
    session.config = replace(config, eval=replace(config.eval, max_prompts=None))  # A sample would break up the chats.
    selection = choose_prompts(session, prompts, trained_before(session, draft))
    selection.require_some()
    return selection, [temperatures[id(prompt)] for prompt in selection.prompts]


def _latest_chats(session: Session, poll: Poll) -> list[list[tuple[Prompt, float]]]:
    chats: dict[str, list[tuple[Prompt, float]]] = {}
    for chat_id, prompt, temperature in _held_out_calls(session, poll):
        chats.setdefault(chat_id, []).append((prompt, temperature))
        if len(chats) > _MOST_CONVERSATIONS:
            del chats[next(iter(chats))]
    return list(chats.values())


def _held_out_calls(session: Session, poll: Poll) -> Iterator[tuple[str, Prompt, float]]:
    """All of `data.eval`, or else those of `data.train` that are held out."""
    data, default = session.config.data, default_temperature(session.files.folder)
    share = HELD_OUT if session.config.is_open("data.held_out") else data.held_out
    logs = Logs([], Home(session.config.folder).no_logs)
    images = images_folder(session.config.cache_folder)
    skipped = Skipped("skip" if session.config.is_open("data.on_bad_record") else data.on_bad_record)
    for _, record in read_sources(
        data.eval_sources() or data.train_sources(), data.max_record_chars, poll, logs.unread
    ):
        try:
            call = read_call(record, set(), data.image_rules, default)
            if data.eval or draw_of(call.conversation) < share:
                yield call.chat_id, prompt_of(session.chat, call.conversation, True, images), call.temperature or 0.0
        except BadRecord as error:
            skipped.add(record, error)
    skipped.warn()
