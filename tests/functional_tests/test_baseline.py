"""`evaluate` with a second draft to compare with."""

import pytest
import torch

from megatron_ext import api
from megatron_ext.eagle3.export import export_draft
from megatron_ext.eagle3.spec import spec_for
from megatron_ext.target.files import TargetFiles
from tests.support.drafts import random_draft
from tests.support.paper import paper_config
from tests.support.targets import greedy_rows, write_lines


def test_a_baseline_with_other_taps_has_the_figures_that_it_has_alone(tiny_run, tmp_path, log):
    words = ["red", "fish", "sea", "one", "two", "blue"]
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word, "source": "words"} for word in words])
    settings = [*tiny_run, f"data.eval={prompts}", "eval.max_new_tokens=8", "eval.longest_chain=3"]
    files = TargetFiles(api.load_config(settings).target)
    said = greedy_rows(files.folder, words[:1], 8)[0]["input_ids"][-8:]
    # With one token in its vocabulary, a draft is right whenever the target says that token.
    for name, taps, token in [("new", [1, 2, 3], files.config.vocab_size - 1), ("old", [2, 4, 5], said[1])]:
        draft = random_draft(spec_for(files, paper_config(vocab_size=1, taps=taps)), torch.tensor([token]))
        export_draft(draft, tmp_path / name, torch.float32)

    def evaluate(draft, *more):
        return api.evaluate(api.load_config([*settings, f"eval.draft={tmp_path / draft}", *more]))

    alone, report = evaluate("old"), evaluate("new", f"eval.baseline={tmp_path / 'old'}")
    baseline = report["baseline"]
    assert baseline["acceptance_length"] == alone["acceptance_length"] > report["acceptance_length"]
    assert baseline["difference"] == pytest.approx(report["acceptance_length"] - alone["acceptance_length"])
    assert baseline["by_group"]["words"]["difference"] == baseline["difference"]
    assert report["by_group"]["words"]["prompts"] == report["prompts"] == 6
    assert report["recommended"] == [{"temperature": 0, "num_draft_tokens": None}]
    assert all(part in log.text for part in ("paired over 6 prompts", "95% interval", "none is recommended"))
    with pytest.raises(api.UserError, match="is the folder of the draft to evaluate"):
        evaluate("new", f"eval.baseline={tmp_path / 'new'}")
