"""Begins a home with the user's own draft."""

import re
from dataclasses import replace

from megatron_ext.evaluation.unseen import trained_before
from megatron_ext.methods import method_of_folder
from megatron_ext.names import public_name
from megatron_ext.parallel.world import Poll
from megatron_ext.publishing.card import ModelCard
from megatron_ext.publishing.copies import copy_draft
from megatron_ext.publishing.launch_lines import with_schedule
from megatron_ext.refresh.home import Home, new_outcome
from megatron_ext.refresh.ledger import Ledger
from megatron_ext.refresh.steps import start_digests
from megatron_ext.refresh.wording import describe_lineage
from megatron_ext.run.drafts import draft_digest, draft_folder, load_draft, published_spec
from megatron_ext.run.folder import CARD, TRAINED_PROMPTS
from megatron_ext.run.session import Session
from megatron_ext.serving.card_line import draft_tokens_on_card
from megatron_ext.settings.draft import with_chain_lengths
from megatron_ext.target.served import ServedTarget

_VERBATIM_LINE = re.compile(r"(?<=^    ).*", re.MULTILINE)


def adopt_start(session: Session, home: Home, ledger: Ledger) -> Ledger:
    """Stores a copy of `draft.path` as the first version, so that there is a version to keep or to roll back to."""
    name = str(session.config.draft.path)
    spec, source, trained = published_spec(session, name), draft_folder(session, name), trained_before(session, name)
    load_draft(session, name)  # It is never served unless it loads.
    outcome = new_outcome("adopted", before=None, after=1)
    outcome |= {"source": public_name(name), "target_digest": session.target_digest}
    given = session.config.eval.num_draft_tokens
    count, schedule = (given, []) if given else draft_tokens_on_card(source)
    count = count or with_chain_lengths(session.config, spec).eval.guesses
    target = ServedTarget.of(session.files, session.config.data.processor_args)
    card = ModelCard(method_of_folder(source), spec, target, "that of its source", count)
    text = replace(card, lineage=describe_lineage([outcome])).text()
    text = _VERBATIM_LINE.sub(lambda line: with_schedule(line[0], schedule), text)

    def adopt(_: Poll) -> Ledger:
        with home.new_version(ledger, outcome) as version:
            copy_draft(source, version.draft)
            trained.save(version / TRAINED_PROMPTS, draft_digest(version.draft))
            (version / CARD).write_text(text, encoding="utf-8")
        ledger.start = start_digests(name)
        home.adopt(ledger, outcome)
        return ledger

    return session.world.by_leader(adopt)
