"""Tokenises the data and shows it, before any GPU is paid for."""

import logging
from pathlib import Path

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.prompts import read_conversations, read_eval_prompts
from megatron_ext.data.summary import count_seen, sample_rows, summarise
from megatron_ext.drafting.vocabulary import most_frequent
from megatron_ext.errors import printable, require
from megatron_ext.files import write_text
from megatron_ext.parallel.world import Poll
from megatron_ext.stages.corpus import tokenised
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 20


def prepare_data(session: Session) -> Path:
    """Returns the file with the summary and the sample. The tokens are cached where training will look for them."""
    config, world = session.config, session.world
    _ = session.chat
    if config.trains_on_generated and not world.by_leader(lambda _: config.generated_file.exists()):
        summary, sample = world.by_leader(lambda poll: _of_prompts(session, poll))
    else:
        corpus = tokenised(session)
        summary, sample = world.by_leader(lambda _: _of_corpus(session, corpus))
    path = config.folder / "data_sample.txt"
    world.by_leader(lambda _: write_text(path, f"{summary}\n\n{sample}"))
    logger.info("%s", summary)
    logger.info("A sample of rows is in %s.", path)
    return path


def _of_corpus(session: Session, corpus: Corpus) -> tuple[str, str]:
    config, tokenizer = session.config, session.chat.tokenizer
    counts = corpus.token_counts(session.files.config.vocab_size).supervised
    # A draft to start from brings its own vocabulary, in its weights.
    draft_ids = None if config.draft.path else most_frequent(counts, config.draft.vocab_size)
    summary = summarise(corpus, counts, draft_ids, tokenizer, config.training_sources())
    if config.data.eval:
        prompts = read_eval_prompts(session.chat, config.data, config.eval.max_prompts)
        summary += f"\nEvaluation: {len(prompts):,} prompts, {count_seen(prompts, corpus):,} also in the training data"
    return summary, sample_rows(corpus, tokenizer, _SAMPLE_ROWS)


def _of_prompts(session: Session, poll: Poll) -> tuple[str, str]:
    """Answering them takes the weights, so they are only read, as `generate` will read them."""
    config, chat = session.config, session.chat
    require(config.given_sources(), "There is no data to prepare. Set data.train or generate.prompts.")
    count, tokens, longest, rows = 0, 0, 0, []
    for count, prompt in enumerate(read_conversations(config.given_sources(), config.data, chat.prompt, poll), 1):
        tokens, longest = tokens + len(prompt), max(longest, len(prompt))
        if count <= _SAMPLE_ROWS:
            text = printable(chat.tokenizer.decode(prompt), keep="\n\t")
            rows.append(f"--- prompt {count}: {len(prompt):,} tokens\n{text}\n")
    require(count, "There are no prompts to answer in generate.prompts.")
    summary = f"Prompts: {count:,}, of {tokens:,} tokens and at most {longest:,} each, which generate has yet to answer"
    if config.data.eval:
        summary += f"\nEvaluation: {len(read_eval_prompts(chat, config.data, config.eval.max_prompts)):,} prompts"
    return summary, "\n".join(rows)
