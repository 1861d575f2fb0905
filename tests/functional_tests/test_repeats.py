"""What a log repeats is read and stored once, and the result is that of the calls by themselves."""

import json
import math
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megatron_ext import api
from megatron_ext.data.corpus import prepare
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.live import SharingFeatures, live_features
from megatron_ext.features.source import read
from megatron_ext.files import gigabytes
from megatron_ext.run.corpus import tokenised
from megatron_ext.run.features import filled_cache
from megatron_ext.run.resolve import provisional_spec
from megatron_ext.run.session import open_session
from megatron_ext.target import attention
from megatron_ext.target.model import Target
from tests.support import templates
from tests.support.drafts import relative_error
from tests.support.logs import SYSTEM, chat_calls
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, column, contents, draft_difference, train, train_on_rank
from tests.support.targets import load_target, save_target, write_lines

CPU = torch.device("cpu")
CALLS = chat_calls(4, systems=(SYSTEM, SYSTEM, SYSTEM, SYSTEM[:100] + "Rhyme. " * 9), retries=0.3)
SHALLOW = {"num_hidden_layers": 2}
HYBRID = {"layer_types": ["conv", "full_attention"], **SHALLOW}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
LONGROPE |= {"original_max_position_embeddings": 256, "factor": 2.0}


@pytest.fixture
def settings(plain_run, tmp_path):
    return [*plain_run, f"data.train={write_lines(tmp_path / 'log.jsonl', CALLS)}", "data.workers=1"]


@pytest.fixture
def rewriting(tmp_path):
    """A template under which no call continues another."""
    (tmp_path / "own.jinja").write_text("{% set enable_thinking = false %}" + templates.QWEN3)
    return f"data.chat_template={tmp_path / 'own.jinja'}"


@pytest.fixture
def tokens_read(monkeypatch):
    """By each pass of the target, but for those by which it checks itself."""
    counts, run = [], Target.run

    def counting(target, tokens, *args, **inputs):
        counts.extend([tokens.numel()] * (tokens.numel() > 33 or inputs.get("position_ids", tokens * 0).max() > 33))
        return run(target, tokens, *args, **inputs)

    monkeypatch.setattr(Target, "run", counting)
    return counts


@contextmanager
def each_call_by_itself():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "finish_corpus", lambda writer, *_: writer.finish())
        yield


def corpus_of(*overrides):
    with open_session(api.load_config(overrides)) as session:
        return tokenised(session)


def cached(*overrides):
    with open_session(api.load_config(overrides)) as session:
        corpus = tokenised(session)
        return corpus, filled_cache(session, corpus, provisional_spec(session))


def cache_on_rank(_, overrides):
    return api.cache_features(api.load_config(overrides))


def assert_the_models_own(folder, corpus, source, packs, taps=(1,)):
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    for pack in packs:
        batch = read(source, corpus, pack, CPU)
        outputs = [plain(row[None], output_hidden_states=True) for row in batch.tokens.split(batch.lengths)]
        states = torch.cat([torch.cat([one.hidden_states[tap][0] for tap in (*taps, -1)], -1) for one in outputs])
        found, top = batch.target_states, torch.zeros_like(batch.tokens)
        top[batch.supervised] = torch.cat([one.logits[0] for one in outputs])[batch.supervised].argmax(-1)
        torch.testing.assert_close(torch.cat([found.aux_hidden_states, found.final], -1), states, rtol=1e-3, atol=2e-4)
        assert torch.equal(found.top, top)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "qwen3_moe", "gemma4_text"])
def test_live_features_are_the_models_own_whatever_is_kept_or_packed(settings, rewriting, tmp_path, family):
    folder = save_target(tmp_path / "target", family, **SHALLOW)
    corpus, target = corpus_of(*settings, rewriting), load_target(folder, [1])
    rows = torch.randperm(len(corpus)).tolist()
    for kept_tokens, packed_tokens in [(0, 0), (101, math.inf), (8192, 0)]:
        target.mode = replace(target.mode, packed_tokens=packed_tokens)
        source = live_features(target, corpus, corpus.prefixes, kept_tokens)
        assert isinstance(source, SharingFeatures)
        assert_the_models_own(folder, corpus, source, [rows[:1], [*rows[1:8], rows[1]]])


def test_a_target_that_goes_on_wrongly_reads_whole_rows(settings, tiny_target, monkeypatch, log):
    monkeypatch.setattr(attention, "views", lambda stretches, kept, new: [new[slice(*stretches[-1][1:])]])
    corpus = corpus_of(*settings)
    source = live_features(load_target(tiny_target, [1]), corpus, corpus.prefixes, 8192)
    assert "from a prefix differs" in log.text
    assert_the_models_own(tiny_target, corpus, source, [[0, 1]])


@pytest.mark.parametrize(
    ("family", "changes", "reason", "is_stored_once"),
    [
        ("llama", SHALLOW, "", True),
        ("lfm2", HYBRID, "it has recurrent layers", True),
        ("llama4_text", SHALLOW, "depends on a token's place", True),
        ("llama", {"rope_parameters": LONGROPE, **SHALLOW}, "", False),
    ],
)
def test_cached_features_are_the_models_own(
    settings, rewriting, tmp_path, log, family, changes, reason, is_stored_once
):
    folder = save_target(tmp_path / "target", family, **changes)
    corpus, cache = cached(*settings, rewriting, f"target.name={folder}", "draft.taps=[1]", "features.shard_tokens=600")
    assert reason in log.text
    stored = sum(len(load_file(path)["top"]) for path in cache.folder.glob("shard-*"))
    assert corpus.manifest.shared_tokens > 0.7 * corpus.manifest.tokens
    assert stored == corpus.manifest.tokens - corpus.manifest.shared_tokens * is_stored_once
    assert_the_models_own(folder, corpus, cache, [list(range(len(corpus)))])


def test_the_target_reads_each_token_once(settings, tiny_target, rewriting, tmp_path, tokens_read):
    corpus, _ = cached(*settings, rewriting)
    assert sum(tokens_read) == corpus.manifest.tokens - corpus.manifest.shared_tokens
    tokens_read.clear()
    log = write_lines(tmp_path / "chats.jsonl", chat_calls(4))
    corpus = corpus_of(*settings, f"data.train={log}")
    source = live_features(load_target(tiny_target, [1]), corpus, corpus.prefixes, 8192)
    for row in range(len(corpus)):
        read(source, corpus, [row], CPU)
    assert sum(tokens_read) == corpus.manifest.tokens - corpus.manifest.shared_tokens


@pytest.mark.slow
@pytest.mark.parametrize("method", [["draft.chain_top_k=null"], ["draft.chain_top_k=50"], ["draft=dspark"]])
def test_the_gradient_is_that_of_the_calls_by_themselves(settings, tmp_path, method):
    """One step holds all the data, and AdamW's first moment is then a tenth of the gradient."""
    settings = [*settings, *method, "train.global_batch_size=99", "train.max_steps=1", "draft.vocab_size=null"]
    with each_call_by_itself():
        train(*settings, f"output_dir={tmp_path / 'calls'}")
    for cache in ("never", "always"):
        train(*settings, f"features.cache={cache}", f"output_dir={tmp_path / cache}")
        assert column(tmp_path / cache, "all_tokens") < column(tmp_path / "calls", "all_tokens")
        for key in ("tokens", "loss", "grad_norm"):
            assert column(tmp_path / cache, key) == pytest.approx(column(tmp_path / "calls", key), rel=1e-5)
        found, expected = (load_file(next(tmp_path.glob(f"{run}/checkpoints/*/rank-*"))) for run in (cache, "calls"))
        moments = [name for name in expected if name.startswith("exp_avg/")]
        assert moments
        assert max(relative_error(found[name], expected[name]) for name in moments) < 1e-4


@pytest.mark.slow
def test_no_result_depends_on_a_resume_or_on_the_ranks(settings, rewriting, tmp_path):
    settings = [*settings, rewriting, "train.micro_batch_tokens=700", "train.max_steps=3", "features.cache=never"]
    train(*settings)
    train(*settings, f"output_dir={tmp_path / 'resumed'}", "train.exit_after_steps=2")
    train(*settings, f"output_dir={tmp_path / 'resumed'}")
    assert draft_difference(tmp_path / "resumed", tmp_path / "run") == 0
    on_ranks(2, train_on_rank, [*settings, "target.shard=true", f"output_dir={tmp_path / 'sharded'}"])
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "sharded", key) == pytest.approx(column(tmp_path / "run", key), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("own_attention", [[], ["target.attention=sdpa"]])
def test_any_ranks_finish_a_cache(settings, rewriting, own_attention):
    """With its own attention the target reads whole rows, so its shards take unlike numbers of calls."""
    settings = [*settings, rewriting, *own_attention, "features.shard_tokens=400"]
    folder = cache_on_rank(None, settings)
    expected, shards = contents(folder), sorted(folder.glob("shard-*"))
    tensors = [{name: tensor.clone() for name, tensor in load_file(path).items()} for path in shards]
    assert len(shards) > 2
    shards[1].unlink()
    cache_on_rank(None, settings)
    torch.testing.assert_close(load_file(shards[1]), tensors[1], rtol=0, atol=0)
    for path in shards[:3]:
        path.unlink()
    on_ranks(2, cache_on_rank, [*settings, "target.shard=true"])
    assert contents(folder).keys() == expected.keys()
    torch.testing.assert_close(list(map(load_file, shards)), tensors, rtol=1e-3, atol=1e-3)


def test_damage_to_a_shared_prefix_is_found_by_a_row_that_borrows_it(settings):
    _, cache = cached(*settings, "features.shard_tokens=1")
    path = cache.folder / "shard-000000.safetensors"
    data, start = bytearray(path.read_bytes()), load_file(path)["taps"][70].numpy().tobytes()
    data[data.index(start)] ^= 1
    path.write_bytes(data)
    with pytest.raises(api.UserError, match=r"shard-000000\.safetensors is damaged"):
        cache.fetch(cache.conversations(len(cache) - 1))


def test_what_generation_captured_is_stored_once_too(settings, tiny_target, tmp_path, log):
    asked = [{"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": word}]} for word in "abc"]
    prompts = [f"generate.prompts={write_lines(tmp_path / 'prompts.jsonl', asked)}", "generate.max_new_tokens=4"]
    settings = [*settings, *prompts, "data.train=null", "draft.taps=[1]"]
    api.cache_features(api.load_config(settings))
    assert "Generation captured them all" in log.text
    corpus, cache = cached(*settings)
    assert cache.prefixes.shared.any()
    assert_the_models_own(tiny_target, corpus, cache, [[0, 1, 2]])


@pytest.mark.parametrize("name", ["v3_logs", "v4_logs"])
def test_a_begun_run_goes_on_from_its_stored_tokens_and_features(tmp_path, monkeypatch, log, name):
    """The first has a row for each call, and version 2 of the cache. The second shares prefixes, in version 3."""
    stored = ROOT / "tests" / "stored"
    shutil.copytree(stored / name, tmp_path, dirs_exist_ok=True)
    shutil.copytree(stored / "v1" / "target", tmp_path / "target")
    monkeypatch.chdir(tmp_path)
    begun = json.loads((tmp_path / "settings.json").read_text())
    (corpus,) = map(Corpus, tmp_path.glob("run/cache/corpus-*"))
    assert bool(corpus.manifest.merged) == bool(corpus.manifest.shared_tokens) == (name == "v4_logs")
    train(*begun["overrides"])
    assert column("run", "loss") == pytest.approx(begun["losses"], rel=1e-4)
    assert "Using the cached features" in log.text


def test_a_cache_of_whole_rows_is_still_found_for_a_corpus_that_now_shares(settings, rewriting, tmp_path, log):
    settings = [*settings, rewriting]
    with each_call_by_itself():
        _, old = cached(*settings, f"data.cache_dir={tmp_path / 'old'}")
    corpus, cache = cached(*settings)
    assert corpus.manifest.shared_tokens
    assert cache.folder == old.folder
    assert "Using the cached features" in log.text
    assert torch.equal(cache.fetch([3]).aux_hidden_states, old.fetch([3]).aux_hidden_states)


def test_the_dry_run_counts_a_shared_prefix_once(settings, rewriting, log):
    train(*settings, rewriting, "dry_run=true")
    _, cache = cached(*settings, rewriting)
    assert f"feature cache: {gigabytes(sum(map(cache.size, range(len(cache)))))}" in log.text
    assert "shared prefixes" in log.text
