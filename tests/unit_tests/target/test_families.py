"""Each family, against transformers' own forward pass and `generate`."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_ext.eagle3.spec import spec_for
from megatron_ext.errors import UserError
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.decoding import Sampling, TargetDecoder, choose_decoding
from megatron_ext.target.embedding_and_head import load_embedding_and_head
from megatron_ext.target.files import TargetFiles
from tests.support.answers import complete
from tests.support.drafts import random_draft, relative_error
from tests.support.eagle3_decoder import Eagle3Decoder
from tests.support.paper import paper_config
from tests.support.runs import column, train
from tests.support.speculation import answer_length, speculate
from tests.support.targets import FAMILIES, load_target, save_target

TAPS = [1, 3, 6]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_target(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder, TAPS)


def test_taps_and_teacher_are_the_models_own_packed_or_not(target, plain):
    tokens, lengths = torch.randint(256, (40,)), [17, 2, 21]
    outputs = [plain(part[None], output_hidden_states=True) for part in tokens.split(lengths)]
    taps = torch.cat([torch.cat([output.hidden_states[tap][0] for tap in TAPS], -1) for output in outputs])
    logits = torch.cat([output.logits[0] for output in outputs])
    assert target.keeps_conversations_apart()
    assert target.mode.attention == "torch"
    for states in (target.read(tokens, lengths), target.read_packed(tokens, lengths)):
        assert relative_error(states.aux_hidden_states, taps) < 1e-4
        assert relative_error(target.head.logits(states.final), logits) < 1e-4
        assert torch.equal(target.head.top_tokens(states.final), logits.argmax(-1))


def test_the_final_norm_turns_the_last_layers_output_into_the_final_state(target, monkeypatch):
    outputs, last = [], target.size.layers
    with target.decoder.layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
        final = target.run(torch.arange(9)[None]).final
    assert torch.equal(target.embedding_and_head.final_norm(outputs[0]), final)
    monkeypatch.setattr(target, "taps", [last])
    assert torch.equal(target.run(torch.arange(9)[None]).aux_hidden_states, outputs[0])
    assert relative_error(TargetDecoder(target, 1).start([range(9)]).aux_hidden_states, outputs[0]) < 1e-4


def test_the_drafts_embedding_is_the_bare_table(target, folder):
    assert torch.equal(target.embedding, load_file(folder / "model.safetensors")["model.embed_tokens.weight"])


@pytest.mark.slow
def test_batched_and_speculative_decoding_give_the_models_own_text(target, plain, folder):
    prompts = [torch.randint(256, (length,)).tolist() for length in (9, 2, 14)]
    expected = [list(prompt) for prompt in prompts]
    for tokens in expected * 12:
        tokens.append(int(plain(torch.tensor([tokens])).logits[0, -1].argmax()))
    sampling = Sampling(12, {expected[1][6]})
    answers = [tokens[-12:][: answer_length(sampling, tokens[-12:])] for tokens in expected]
    # A draft that can only say two of the answer's tokens is right now and then.
    spec = spec_for(TargetFiles(TargetConfig(str(folder))), paper_config(vocab_size=2, taps=TAPS))
    draft = random_draft(spec, torch.tensor([answers[0][-1], answers[2][-1]]))
    assert choose_decoding(target, 0).paged
    assert complete(target, prompts, sampling, [0, 1, 2]) == answers
    assert [
        found.answer
        for found in speculate(target, Eagle3Decoder(draft, target.embedding, 3), prompts, 3, sampling, [0, 1, 2])
    ] == answers


@pytest.mark.slow
def test_it_trains_and_exports(folder, plain_run, tmp_path):
    assert train(*plain_run, f"target.name={folder}", "train.max_steps=3", "draft.vocab_size=16").draft.is_dir()
    losses = column(tmp_path / "run", "loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("family", "cause"),
    [("t5", "not a causal"), ("bert", "not a causal"), ("mamba", "no attention layers"), ("deepseek_v4", "compressed")],
)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, family, cause):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"\({family}\).*{cause}"):
        TargetFiles(TargetConfig(str(tmp_path)))


def test_missing_or_pickled_weights_are_refused(tmp_path):
    path = save_target(tmp_path) / "model.safetensors"
    weights = load_file(path)
    save_file({name: weight.clone() for name, weight in weights.items() if "layers.3." not in name}, path)
    with pytest.raises(UserError, match="lacks 9 weights"):
        load_target(tmp_path, TAPS)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="no safetensors"):
        load_embedding_and_head(TargetFiles(TargetConfig(str(tmp_path))), torch.device("cpu"))


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(UserError, match=r"target\.trust_remote_code=true"):
        TargetFiles(TargetConfig(str(tmp_path)))


def test_a_shallow_target_needs_explicit_taps(tmp_path):
    files = TargetFiles(TargetConfig(str(save_target(tmp_path, num_hidden_layers=3))))
    with pytest.raises(UserError, match=r"draft\.taps"):
        spec_for(files, paper_config())
    with pytest.raises(UserError, match="reach past the 3 layers"):
        spec_for(files, paper_config(taps=[1, 2, 4]))
