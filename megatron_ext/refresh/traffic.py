"""Collects logged requests as they were served, for `measure_speedup` to send again."""

from collections.abc import Iterator

from megatron_ext.data.corpus.split import beginnings_of
from megatron_ext.data.reading.calls import Call, read_call
from megatron_ext.data.reading.messages import NotACall
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.skipped import Skipped
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.errors import require
from megatron_ext.evaluation.prompts import Prompt, Selection, answerable, images_folder, prompt_of
from megatron_ext.evaluation.unseen import choose_prompts, trained_before
from megatron_ext.generation.sampling import default_temperature
from megatron_ext.parallel.world import Poll
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.sides import Sides
from megatron_ext.run.session import Session
from megatron_ext.settings.data import HELD_OUT
from megatron_ext.settings.overriding import overridden

_MOST_CONVERSATIONS = 512


def logged_requests(session: Session, draft: str) -> tuple[Selection, list[float]]:
    """Returns every call of some unseen conversations, and their temperatures.

    Each conversation's calls are consecutive.
    """
    config, context = session.config, session.chat.context_length
    chats = session.world.by_leader(lambda poll: _latest_chats(session, poll))
    require(chats, "No conversation in the logs is held out. Give more logs as data.train, or other ones as data.eval.")
    temperatures = {id(prompt): temperature for chat in chats for prompt, temperature in chat}
    prompts = answerable([prompt for chat in chats for prompt, _ in chat], context, config.eval)
    session = session.with_config(overridden(config, {"eval.max_prompts": None}))  # A sample would break up the chats.
    selection = choose_prompts(session, prompts, trained_before(session, draft))
    selection.require_some()
    return selection, [temperatures[id(prompt)] for prompt in selection.prompts]


def _latest_chats(session: Session, poll: Poll) -> list[list[tuple[Prompt, float]]]:
    chats: dict[int, list[tuple[Prompt, float]]] = {}
    for chat_id, prompt, temperature in _held_out_calls(session, poll):
        chats.setdefault(chat_id, []).append((prompt, temperature))
        if len(chats) > _MOST_CONVERSATIONS:
            del chats[next(iter(chats))]
    return list(chats.values())


def _held_out_calls(session: Session, poll: Poll) -> Iterator[tuple[int, Prompt, float]]:
    """Yields the conversation key, prompt and temperature of each call in `data.eval`, or else of each held-out call in
    `data.train`.
    """
    config, data = session.config, session.config.data
    sides = Sides.read(Home(config.folder).sides, HELD_OUT if config.is_open("data.held_out") else data.held_out)
    sides.survey(beginnings_of(call.conversation) for _, call in _calls(session, Skipped("skip"), poll))
    images = images_folder(config.cache_folder)
    skipped = Skipped("skip" if config.is_open("data.on_bad_record") else data.on_bad_record)
    for record, call in _calls(session, skipped, poll):
        beginnings = beginnings_of(call.conversation)
        try:
            if data.eval or sides.holds_out(beginnings):
                prompt = prompt_of(session.chat, call.conversation, True, images)
                yield sides.key(beginnings), prompt, call.temperature or 0.0
        except BadRecord as error:
            skipped.add(record, error)
    skipped.warn()


def _calls(session: Session, skipped: Skipped, poll: Poll) -> Iterator[tuple[Record, Call]]:
    data, default = session.config.data, default_temperature(session.files.folder)
    logs, sources = Logs([], Home(session.config.folder).no_logs), data.eval_sources() or data.train_sources()
    for _, record in read_sources(sources, data.max_record_chars, poll, logs.unread):
        try:
            yield record, read_call(record, set(), data.image_rules, default)
        except NotACall:
            continue
        except BadRecord as error:
            skipped.add(record, error)
    require(not logs.unreadable, logs.describe_unreadable())
