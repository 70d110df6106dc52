"""A port against its source, with no map between their weights."""

import copy

import ports
import pytest
import torch
from graphs import Flat, Source, traced
from helpers import laws_with, result_of, tiny
from ports import FAULTS, convert, small_llama
from torch import nn

from decodercheck import DecoderCheckError, check, preset, replay, write_report
from decodercheck.reference import Decoder

PARTS = ["parity.forward", "parity.sublayers", "parity.weights"]


def planted(source, *faults):
    port = convert(source)
    for fault, layer in faults:
        fault(port.layers[layer])
    return port


def wrong_sites(report):
    return [each for each in report.failures if each.law == "parity.sublayers"]


def notes_of(report):
    return " ".join(note for result in report.results for note in result.notes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.lengthy
def test_a_fused_and_interleaved_port_passes(dtype):
    source = small_llama()
    report = check(convert(source), against=source, dtype=dtype, laws="parity")
    assert laws_with(report, "pass") == {*PARTS, "parity.cached"}, report
    assert "27 of its 27 tensors have a partner" in notes_of(report) and "8 fused, 4 permuted" in notes_of(report)
    assert "Its cache holds the source's keys or values with their channels permuted" in notes_of(report)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("layers", "dtype"), [([2], "bfloat16"), ([0, 1, 2, 3], "float32")])
@pytest.mark.lengthy
def test_a_fault_is_named_in_every_layer_that_has_it(fault, layers, dtype):
    source, (kind, words) = small_llama(), FAULTS[fault]
    report = check(planted(source, *((fault, each) for each in layers)), against=source, dtype=dtype, laws=PARTS)
    assert [each.layer for each in wrong_sites(report)] == layers, report
    assert all(kind in each.evidence.site and words in each.cause for each in wrong_sites(report)), report
    assert len(report.faults) == 1 and report.faults[0][0].layer == layers[0], report
    assert (f"{kind} in layers 1-3" in str(report)) == (len(layers) > 1)


def test_two_faults_are_found_in_one_run_and_replayed():
    source = small_llama()
    port = planted(source, (ports.transposed, 1), (ports.never_loaded, 3))
    report = check(port, against=source, profile="quick")
    assert [(fault[0].layer, fault[0].cause_id) for fault in report.faults] == [
        (1, "transposed"),
        (3, "not_loaded"),
    ]
    assert "no partner in the source: layers.3.ffn.w2.weight" in notes_of(report)
    assert "The source's tensors with no partner: model.layers.3.mlp.down_proj.weight" in notes_of(report)
    assert f"{len(laws_with(report, 'fail'))} broken" in str(report)
    again = replay(wrong_sites(report)[1].evidence.counterexample, port, against=source)
    assert [each.layer for each in again.failures] == [1, 3]


def test_a_nan_hides_no_later_fault():
    source = small_llama()
    port = planted(source, (ports.gate_and_up_swapped, 2))
    port.layers[0].attn.wo.weight.data.fill_(torch.nan)
    found = wrong_sites(check(port, against=source, laws="parity.sublayers"))
    assert [(each.layer, each.cause_id) for each in found] == [
        (0, "not_loaded"),
        (2, "gate_swapped"),
    ]


def test_a_tensor_of_another_layer_is_named():
    source = small_llama()
    port = convert(source)
    port.layers[2].attn.wo.load_state_dict(port.layers[1].attn.wo.state_dict())
    (found,) = wrong_sites(check(port, against=source, laws="parity.sublayers"))
    assert "layers.2.attn.wo.weight holds the source's model.layers.1.self_attn.o_proj.weight" in found.cause


def test_the_embedding_and_the_head_are_stages_too():
    source = small_llama()
    port = convert(source)
    port.tok.weight.data *= 2
    port.out.reset_parameters()
    found = wrong_sites(check(port, against=source, laws="parity.sublayers"))
    assert [each.evidence.site for each in found] == ["embedding", "head"] and "never loaded" in found[1].cause


def test_a_baseline_accepts_only_the_sites_that_it_knows():
    source = small_llama()
    options = {"against": source, "laws": "parity.sublayers"}
    known = (ports.transposed, 1), (ports.never_loaded, 3)
    write_report(check(planted(source, *known), **options), "base.json", "json")
    assert check(planted(source, *known), baseline="base.json", **options)
    worse = check(planted(source, *known, (ports.never_loaded, 1)), baseline="base.json", **options)
    assert [each.evidence.site for each in worse.failures] == ["layer 1, feed-forward (layers.1.ffn)"]


def test_rows_that_no_case_looks_up_are_still_compared():
    source = small_llama(vocab_size=5000)
    lost, moved = convert(source), convert(source)
    lost.tok.weight.data[4997:] = 0
    moved.tok.weight.data[[4000, 4001]] = moved.tok.weight.data[[4001, 4000]]
    for port, words in ((lost, "rows 4997 to 4999"), (moved, "row 4000 of tok.weight is row 4001")):
        report = check(port, against=source, laws=PARTS, profile="quick")
        assert laws_with(report, "fail") == {"parity.weights"} and words in report.failures[0].reason


def test_an_expert_that_no_case_reaches_is_still_compared():
    source = Decoder(preset("mixtral", ff_bias=True))
    source.blocks[1].feed_forward.router.bias.data[3] = -100
    port = copy.deepcopy(source)
    port.blocks[1].feed_forward.experts[3].up.reset_parameters()
    report = check(port, against=source, laws=PARTS, profile="quick")
    assert laws_with(report, "fail") == {"parity.weights"} and report.failures[0].layer == 1


class Finishing(nn.Module):
    def __init__(self, head, finish):
        super().__init__()
        self.head, self.finish = head, finish

    def forward(self, x):
        return self.finish(self.head(x))


def padded(port):
    for table in (port.tok, port.out):
        table.weight = nn.Parameter(nn.functional.pad(table.weight, [0, 0, 0, 38]))
    port.tok.num_embeddings = port.out.out_features = 128


def padded_with_minus_infinity(port):
    padded(port)
    port.out = Finishing(port.out, lambda logits: logits.masked_fill(torch.arange(128) >= 90, -torch.inf))


def log_probabilities(port):
    port.out = Finishing(port.out, lambda logits: logits.log_softmax(-1))


def centred_head(port):
    port.out.weight.data -= port.out.weight.data.mean(0)


def folded_gains(port):
    pairs = [pair for each in port.layers for pair in ((each.attn_norm, each.attn.wqkv), (each.ffn_norm, each.ffn.w13))]
    for norm, linear in [*pairs, (port.norm, port.out)]:
        linear.weight.data *= norm.weight.data
        norm.reset_parameters()


def permuted_stream(port):
    order = torch.randperm(32)
    for name, weight in port.named_parameters():
        weight.data = weight.data[order] if name.endswith(("wo.weight", "w2.weight")) else weight.data[..., order]


def permuted_neurons(port):
    for layer in port.layers:
        order = torch.randperm(48)
        layer.ffn.w13.weight.data = layer.ffn.w13.weight.data[torch.cat([order, order + 48])]
        layer.ffn.w2.weight.data = layer.ffn.w2.weight.data[:, order]


def rotated_stream(port):
    folded_gains(port)
    rotation = torch.linalg.qr(torch.randn(32, 32, dtype=torch.float64)).Q
    for name, weight in port.named_parameters():
        if weight.ndim > 1:
            writes = name.endswith(("wo.weight", "w2.weight"))
            weight.data = (rotation.T @ weight.double() if writes else weight.double() @ rotation).float()


def scale_folded_into_values(port):
    for layer in port.layers:
        layer.attn.wqkv.weight.data[-16:] *= 0.3
        layer.attn.wo.weight.data /= 0.3


def stored_in_float16(port):
    port.half().float()


def final_norm_in_the_last_block(port):
    class Last(type(port.layers[-1])):
        def forward(self, x, past):
            x, present = super().forward(x, past)
            return self.last_norm(x), present

    port.layers[-1].__class__, port.layers[-1].last_norm, port.norm = Last, port.norm, nn.Identity()


# Each with what the report says of it.
HARMLESS = {
    padded: "padded from 90 to 128",
    padded_with_minus_infinity: "padded from 90 to 128",
    log_probabilities: "plus a constant at each position",
    centred_head: "plus a constant at each position",
    folded_gains: "changed in value",
    scale_folded_into_values: "4 changed in value",
    permuted_stream: "channels in another order",
    permuted_neurons: "6 permuted",
    rotated_stream: "agrees with the source's nowhere",
    stored_in_float16: "rounded to float16",
    final_norm_in_the_last_block: "by design",
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.lengthy
def test_a_harmless_difference_is_stated_and_passes(change, dtype):
    source = small_llama(num_hidden_layers=2)
    change(port := convert(source))
    laws = ["parity", "grad.parity", "grad.training", "shape.finite"]
    report = check(port, against=source, dtype=dtype, laws=laws)
    assert report.verdict == "pass", report
    assert dtype != "float32" or HARMLESS[change] in str(report), report


@pytest.mark.parametrize("change", [padded, log_probabilities, folded_gains, permuted_stream, stored_in_float16])
@pytest.mark.lengthy
def test_a_harmless_difference_hides_no_fault(change):
    source = small_llama()
    change(port := planted(source, (ports.wrong_base, 2)))
    (fault,) = check(port, against=source, laws=PARTS).faults
    assert (fault[0].layer, fault[0].cause) == (2, "a wrong RoPE base: it is 100,000")


def test_a_faint_fault_shows_in_a_half_precision_port():
    source = small_llama()
    port = convert(source)
    port.layers[1].ffn.w2.register_forward_hook(lambda module, given, output: output * 1.002)
    assert [each.layer for each in wrong_sites(check(port, against=source, dtype="bfloat16", laws=PARTS))] == [1]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
def test_other_blocks_are_isolated_too(family):
    source = tiny(family, num_hidden_layers=3)
    port = copy.deepcopy(source)
    blocks = next(each for each in port.modules() if isinstance(each, nn.ModuleList))
    next(each for each in blocks[1].mlp.parameters() if each.ndim == 2).data.normal_(0, 0.02)
    (found,) = wrong_sites(check(port, against=source, laws="parity.sublayers"))
    assert "layer 1, feed-forward" in found.evidence.site and "never loaded" in found.cause


def test_a_graph_can_be_the_source():
    assert "parity.sublayers" in laws_with(check(Source, against=traced(Flat()), laws=PARTS), "pass")


def test_unrelated_decoders_are_named():
    report = check(convert(small_llama()), against=small_llama(), laws="parity")
    (fault,) = report.faults
    assert report.exit_code == 1 and "unrelated" in fault[0].cause and fault[0].layer is None
    assert result_of(report, "parity.weights").status == "skip"
    with pytest.raises(DecoderCheckError, match="unrelated"):
        check(convert(small_llama(vocab_size=128)), against=small_llama())


def test_a_port_that_lacks_real_tokens_is_refused():
    source = small_llama(vocab_size=96)
    port = convert(source)
    port.tok, port.out = nn.Embedding.from_pretrained(port.tok.weight[:87]), Finishing(port.out, lambda y: y[..., :87])
    with pytest.raises(DecoderCheckError, match="vocab is 87 in the subject and 96"):
        check(port, against=source)
    source.model.embed_tokens.weight.data[87:] = 0
    assert "87 of the source's 96 tokens" in str(report := check(port, against=source, laws=PARTS)) and report


def test_blocks_that_pass_two_streams_are_placed_by_their_weights():
    class Layer(ports.example["Layer"]):
        def forward(self, pair, past):
            x = pair if isinstance(pair, torch.Tensor) else pair[0] + pair[1]
            attended, present = self.attn(self.attn_norm(x), past)
            return (self.ffn(self.ffn_norm(x + attended)), x + attended), present

    source = small_llama()
    port = planted(source, (ports.transposed, 2))
    for layer in port.layers:
        layer.__class__ = Layer
    port.norm.register_forward_pre_hook(lambda module, given: given[0][0] + given[0][1])
    first = check(port, against=source, laws=PARTS).faults[0][0]
    assert (first.layer, first.cause_id) == (2, "transposed")


def test_a_wrong_embedding_beside_a_fault_in_every_sublayer_is_placed():
    source = small_llama(num_hidden_layers=2)
    port = planted(source, *((fault, layer) for fault in (ports.wrong_base, ports.scaled) for layer in (0, 1)))
    port.tok.weight.data *= 2
    assert len(wrong_sites(check(port, against=source, laws="parity.sublayers"))) == 5
