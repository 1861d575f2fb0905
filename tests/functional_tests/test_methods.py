"""A method that the stages have never heard of, and formats that have grown since a run was stored."""

import json
import shutil
from dataclasses import dataclass

import pytest

from megatron_ext import api
from megatron_ext.eagle3.method import Eagle3
from megatron_ext.eagle3.spec import Eagle3Spec, spec_for
from megatron_ext.evaluation.acceptance import tally
from megatron_ext.evaluation.unseen import unseen_prompts
from megatron_ext.methods import METHODS
from megatron_ext.run.drafts import load_draft
from megatron_ext.run.session import open_session
from megatron_ext.target.decoding import Sampling
from tests.support.eagle3_decoder import Eagle3Decoder
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, column, draft_difference, rows, train
from tests.support.speculation import speculate
from tests.support.targets import greedy_rows, save_target, write_lines
from tests.support.toy import Toy

pytestmark = pytest.mark.slow


@pytest.fixture
def toy(plain_run, monkeypatch):
    monkeypatch.setitem(METHODS, "toy", Toy)
    return [*plain_run, "draft.method=toy"]


def test_plain_autograd_gets_its_true_gradient_in_fp16(toy, tmp_path):
    for precision in ("fp32", "fp16"):
        train(*toy, f"precision={precision}", "train.max_steps=3", f"output_dir={tmp_path / precision}")
    assert column(tmp_path / "fp16", "loss_scale") == [65536] * 3
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "fp16", key) == pytest.approx(column(tmp_path / "fp32", key), rel=0.01)


def test_it_trains_in_fp16_resumes_exports_and_is_evaluated(toy, tmp_path):
    words = ["red", "fish", "sea"]
    target = save_target(tmp_path / "target", "granite", logits_scaling=0.02)  # Sure of each token.
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word} for word in words])
    data = write_lines(tmp_path / "answers.jsonl", greedy_rows(target, words, 24))
    settings = [*toy, f"target.name={target}", f"data.train={data}", f"data.eval={prompts}", "precision=fp16"]
    settings += ["eval.seen=true"]
    settings += ["train.max_steps=40", "log.every=10", "eval.every=30", "draft.head_init=random"]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    assert train(*settings, "train.exit_after_steps=20").draft is None
    result = train(*settings)
    assert column(tmp_path / "run", "loss") == column(tmp_path / "unbroken", "loss")
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") == 0
    assert result.evaluation["acceptance_length"] > 3.5
    assert rows(tmp_path / "run")[-1]["eval_acceptance_length"] == pytest.approx(
        result.evaluation["acceptance_length"], abs=0.3
    )
    longest = result.evaluation["by_chain_length"][-1]
    assert 0 < longest["estimated_speed_up"] < longest["acceptance_length"]
    assert "# Toy draft" in (result.draft / "README.md").read_text()

    # A checkpoint and a draft each say what they are.
    alone = api.load_config([*settings, "draft.method=eagle3"])
    assert api.export(alone) == result.draft
    assert api.evaluate(alone)["accepted_per_position"] == result.evaluation["accepted_per_position"]
    with pytest.raises(api.UserError, match=r"draft\.method was toy and is now eagle3"):
        api.train(alone)
    with pytest.raises(api.UserError, match=r"Set draft\.method=toy"):
        train(*settings, "draft.method=eagle3", f"draft.path={result.draft}", f"output_dir={tmp_path / 'warm'}")


def train_toys(_, runs):
    METHODS["toy"] = Toy
    for overrides in runs:
        train(*overrides)


def test_every_layout_and_source_of_features_gives_it_the_same_run(toy, tmp_path):
    settings = [*toy, "train.global_batch_size=11"]  # The last step has one conversation, and leaves a rank empty.
    train(*settings)
    cases = {"ddp": "always", "distributed_optimizer": "never", "fsdp": "never"}
    runs = [[*settings, f"parallel={k}", f"features.cache={v}", f"output_dir={tmp_path / k}"] for k, v in cases.items()]
    on_ranks(2, train_toys, runs)
    for layout in cases:
        assert column(tmp_path / layout, "grad_norm") == pytest.approx(column(tmp_path / "run", "grad_norm"), rel=1e-5)
        assert draft_difference(tmp_path / layout, tmp_path / "run") < 1e-4


def test_its_dry_run_counts_five_taps(toy, log):
    train(*toy, "dry_run=true", "train.micro_batch_tokens=512", "train.global_batch_size=20")
    assert f"features: {512 * (6 * 32 * 4 + 8) / 1e6:.2f} MB" in log.text


def test_evaluation_gives_the_rounds_of_real_speculative_decoding(plain_run, tiny_data):
    settings = [*plain_run, f"data.eval={tiny_data[1]}", "train.epochs=3"]
    result = train(*settings)
    with open_session(api.load_config(settings)) as session:
        draft = load_draft(session, str(result.draft))
        prompts = [prompt.tokens for prompt in unseen_prompts(session, str(result.draft)).prompts]
        target, sampling = session.backend.reader.target(draft.spec.taps), Sampling(16, session.stop_ids)
        decoder = Eagle3Decoder(draft, target.embedding, len(prompts))
        answers = speculate(target, decoder, prompts, 3, sampling, range(len(prompts)))
    decoded = tally((accepted for answer in answers for accepted in answer.accepted), 3)
    assert decoded["accepted_per_position"][0] > 0
    assert {key: result.evaluation[key] for key in decoded} == decoded


@dataclass(frozen=True)
class GrownSpec(Eagle3Spec):
    experts: int = 1


def test_a_release_with_a_new_field_and_new_versions_resumes_version_1(tmp_path, monkeypatch, log):
    monkeypatch.setattr(Eagle3, "spec_type", GrownSpec)
    monkeypatch.setattr(Eagle3, "new_spec", lambda _, *given: GrownSpec(**vars(spec_for(*given))))
    monkeypatch.setattr("megatron_ext.eagle3.published.Eagle3Spec", GrownSpec)
    for module in ("training.checkpoint", "features.cache", "publishing.folders"):
        monkeypatch.setattr(f"megatron_ext.{module}.FORMAT_VERSION", 99)
    folder = shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1")
    stored, old_draft = json.loads((folder / "settings.json").read_text()), folder / "old"
    (folder / "run" / "draft").rename(old_draft)
    settings = [*stored["overrides"], f"target.name={folder / 'target'}", f"data.train={folder / 'train.jsonl'}"]
    train(*settings, f"output_dir={folder / 'run'}")
    assert column(folder / "run", "loss") == pytest.approx(stored["losses"], rel=1e-4)
    assert "Resumed from" in log.text
    assert "Using the cached features" in log.text
    assert "changed settings" not in log.text
    assert train(*settings, f"output_dir={tmp_path / 'warm'}", f"draft.path={old_draft}").draft.is_dir()

    monkeypatch.setattr(Eagle3, "spec_type", Eagle3Spec)
    with pytest.raises(api.UserError, match=r"has \['experts'\], which this release lacks\. Upgrade"):
        api.export(api.load_config([f"output_dir={folder / 'run'}"]))
    monkeypatch.undo()
    with pytest.raises(api.UserError, match="format version 99, and this release reads up to"):
        api.export(api.load_config([f"output_dir={folder / 'run'}"]))
