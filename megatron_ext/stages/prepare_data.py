"""Tokenises the data and shows it, before any GPU is paid for."""

import logging
from functools import partial
from pathlib import Path

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import sample_rows, spelt_out, summarise
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.drafting.vocabulary import most_frequent
from megatron_ext.errors import printable, require
from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.evaluation.unseen import choose_prompts, eval_prompts, held_out_prompts, trained_in_run
from megatron_ext.evaluation.wording import describe_prompts
from megatron_ext.parallel.world import Poll
from megatron_ext.run.corpus import temporary_corpus, tokenised
from megatron_ext.run.data_limits import resolve_data
from megatron_ext.run.folder import DATA_SAMPLE
from megatron_ext.run.session import Session

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 20


def prepare_data(session: Session) -> Path:
    """Returns the file with the summary and the sample. The tokens are cached where training will look for them."""
    config, world = session.config, session.world
    session.claim("prepare_data", DATA_SAMPLE)
    prompts = eval_prompts(session)
    session, about_prompts = resolve_data(session), f"{len(prompts):,} prompts"
    if config.trains_on_generated and not world.by_leader(lambda _: config.generated_file.exists()):
        summary, sample = world.by_leader(lambda poll: _before_generation(session, poll))
    else:
        corpus = tokenised(session)
        summary, sample = world.by_leader(lambda _: _of_corpus(session, corpus))
        prompts = prompts or held_out_prompts(session, corpus.folder)
        if prompts:
            selection = choose_prompts(session, prompts, trained_in_run(session, corpus))
            about_prompts = f"{len(selection.prompts):,} prompts. {describe_prompts(selection.facts())}"
    summary += f"\nEvaluation: {about_prompts}" if prompts else ""
    path = session.folder / DATA_SAMPLE
    world.by_leader(lambda _: session.folder.write(DATA_SAMPLE, f"{summary}\n\n{sample}"))
    logger.info("%s", summary)
    logger.info("A sample of rows is in %s.", path)
    return path


def _before_generation(session: Session, poll: Poll) -> tuple[str, str]:
    about_prompts, prompts = _of_prompts(session, poll)
    if not session.config.answered_sources():
        return about_prompts, prompts
    with temporary_corpus(session, session.config.answered_sources(), poll) as corpus:
        about_rows, rows = _of_corpus(session, corpus)
    return f"{about_rows}\n{about_prompts}", f"{rows}\n{prompts}"


def _of_corpus(session: Session, corpus: Corpus) -> tuple[str, str]:
    config, tokenizer = session.config, session.chat.tokenizer
    counts = corpus.token_counts(session.files.config.vocab_size).supervised
    # A draft to start from brings its own vocabulary, in its weights, and a rule's is known only to `train`.
    is_unknown = config.draft.path or "draft.vocab_size" in config.pending()
    draft_ids = None if is_unknown else most_frequent(counts, config.draft.vocab_size)
    summary = summarise(corpus, counts, draft_ids, tokenizer, config.training_sources())
    return summary, sample_rows(corpus, tokenizer, _SAMPLE_ROWS)


def _of_prompts(session: Session, poll: Poll) -> tuple[str, str]:
    """Returns a summary and a sample of the prompts. Answering them needs the weights, so they are only read."""
    config, chat = session.config, session.chat
    require(config.given_sources(), "There is no data to prepare. Set data.train or generate.prompts.")
    count, tokens, longest, rows = 0, 0, 0, []
    prompts = read_conversations(config.given_sources(), config.data, partial(prompt_of, chat), poll)
    for count, prompt in enumerate((one.key for one in prompts), 1):
        tokens, longest = tokens + len(prompt), max(longest, len(prompt))
        if count <= _SAMPLE_ROWS:
            text = printable(spelt_out(prompt, chat.tokenizer), keep="\n\t")
            rows.append(f"--- prompt {count}: {len(prompt):,} tokens\n{text}\n")
    require(count, "There are no prompts to answer in generate.prompts.")
    summary = f"Prompts: {count:,}, of {tokens:,} tokens and at most {longest:,} each, which generate has yet to answer"
    return summary, "\n".join(rows)
