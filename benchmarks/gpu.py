"""Everything that needs a GPU. Each row runs in a process of its own, since some leave their CUDA context unusable."""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from multiprocessing import get_context
from pathlib import Path

import torch
import torch_kernels

import decodercheck
from decodercheck.adapters.devices import can_compute
from decodercheck.faults import FAULTS
from decodercheck.reference import PRESETS, Decoder
from decodercheck.reference.feed_forward import FeedForward
from decodercheck.reports.terminal import render_latency

EXAMPLES = Path(__file__).parent.parent / "examples"
DTYPES = torch_kernels.DTYPES
BACKENDS = {"math": "float32", "efficient": "float32", "flash": "bfloat16", "cudnn": "float16"}
FAULT_PARTS = 4
STORE = "if (row < rows && column < out) y[row"
SPIN = "for (long start = clock64(); past > 2 && clock64() - start < 10'000'000'000;);"  # seconds, to spare the GPU
# Each is a change to the CUDA example, and any settings that it needs.
PLANTED = {
    "partial tile dropped": ("tile < seen; tile += WARP", "tile < max(1, seen / WARP * WARP); tile += WARP", ""),
    "write past the end": (STORE, "if (row <= rows && column < out) y[row", ""),
    "output unwritten": (STORE, "if (row < rows && column < min(out, 255 + (out != VOCAB) * out)) y[row", ""),
    "stale cache": ("        past = 0;", "", ""),
    "no maximum": ("fmaxf(maximum, warp_max(score))", "0", ""),
    "spare cache read": ("key < count; key++", "key < WARP; key++", ""),
    "illegal address": ("values[to] = v[from];", "values[to + (long(past > 2) << 40)] = v[from];", ""),
    "hang": ("values[to] = v[from];", f"values[to] = v[from]; {SPIN}", ",timeout=2"),
}
check = partial(decodercheck.check, device="cuda", save_to=None)
bench = partial(decodercheck.bench, device="cuda", save_to=None, prompt=64, max_seconds=2)


def on_gpu(name):
    torch.manual_seed(0)
    return Decoder(decodercheck.preset(name)).cuda()


def llama(**changes):
    import transformers

    sizes = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 300}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))


def ported(dtype, is_faulty=False):
    source = llama()
    port = runpy.run_path(str(EXAMPLES / "fused_llama.py"))["convert"](source)
    if is_faulty:
        port.layers[1].attn.wo.weight.data = port.layers[1].attn.wo.weight.data.T.contiguous()
    return check(port, against=source.cuda(), dtype=dtype, laws=["parity"] * is_faulty)


def spread(scale=1.0, laws=()):
    """By the hooks that `device_map` uses. The CPU stands in for a second GPU."""
    import accelerate

    model = llama()
    model.model.layers[1].self_attn.scaling *= scale
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 0)
    return decodercheck.check(accelerate.dispatch_model(model, places, main_device="cpu"), laws=laws, save_to=None)


def large():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device("cuda"), torch.no_grad():
        model = llama(num_hidden_layers=22, vocab_size=32_000, **sizes)
        model(torch.zeros(1, 70, dtype=torch.long))
    own = torch.cuda.max_memory_allocated()
    report = decodercheck.check(model, save_to=None)
    ratio = torch.cuda.max_memory_allocated() / own
    report.subjects[0].notes.append(f"The check took {ratio:.2f} times its {own / 2**30:.1f} GiB of GPU memory.")
    report.error = "That is over 1.5." if ratio > 1.5 else None
    return report


def compiled():
    return torch.compile(runpy.run_path(str(EXAMPLES / "tiny_gpt.py"))["build"]())


class RunningSum(torch.nn.Module):
    """Only its table of positions states its limit, unless it is given one."""

    def __init__(self, max_length=None):
        super().__init__()
        self.max_length = max_length
        self.tokens, self.positions = torch.nn.Embedding(50, 16), torch.nn.Embedding(40, 16)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return x.cumsum(1).tanh() @ self.tokens.weight.T


def under_tf32(subject, **options):
    torch.set_float32_matmul_precision("high")
    return check(subject, **options)


class AtomicFeedForward(FeedForward):
    def forward(self, x):
        terms = (self.activation(self.up(x))[..., None] * self.down.weight.T).movedim(-2, 0)
        slots = torch.zeros(len(terms), dtype=torch.long, device=x.device)
        return torch.zeros_like(x)[None].index_add_(0, slots, terms)[0] + self.down.bias


def atomic():
    decoder = Decoder(decodercheck.preset("gpt2"))
    for block in decoder.blocks:
        block.feed_forward.__class__ = AtomicFeedForward
    return decoder


def until_lost(names):
    """A fault that reads past a table leaves the GPU unusable in this process."""
    torch.set_num_threads(2)
    usable = takewhile(lambda _: can_compute("cuda"), names)
    return [check(FAULTS[name].build(), laws=FAULTS[name].laws) for name in usable]


def every_fault(part):
    """What was missed, if anything was."""
    names, reports = list(FAULTS)[part::FAULT_PARTS], []
    while len(reports) < len(names):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            reports += pool.submit(until_lost, names[len(reports) :]).result()
    assert not (raised := [str(each) for each in reports if "The diagnosis of" in str(each)]), raised[0]
    missed = [result for report in reports for result in report.results if result.status != "fail"]
    subjects = [report.subjects[0] for report in reports if any(each in missed for each in report.results)]
    return reports[0].model_copy(update={"results": missed, "subjects": subjects}) if missed else reports[0]


def planted(name, **options):
    old, new, settings = PLANTED[name]
    source = (EXAMPLES / "llama.cu").read_text()
    assert source.count(old) == 1
    Path("faulty.cu").write_text(source.replace(old, new))
    return check(f"faulty.cu{settings}", **options)


def diagnosed():
    fault = FAULTS["ScaleOffByOne"]
    report = check(fault.build(layer=1), laws="parity")
    assert {(each.layer, each.cause_id) for each in report.failures} == {(1, fault.cause.id)}, report
    return report


def out_of_bounds(q, k, v):
    return torch_kernels.sdpa(q, k, v[:, :, torch.arange(v.shape[2], device=v.device) + (v.shape[2] > 32)])


def exported(name, dtype):
    return decodercheck.export(on_gpu(name), "model.onnx", dtype=dtype, device="cuda", save_to=None)


def exported_with_tf32(name):
    decodercheck.export(on_gpu(name), "model.onnx", laws="shape.output", profile="quick", save_to=None)
    return check("model.onnx,provider_options.use_tf32=1", against=on_gpu(name))


def timed_as_by_events():
    """Its kernels outlast their launch, and copying its logits to the host would take longer than making them."""
    spec = decodercheck.Spec(vocab=32_000, width=1024, heads=16, layers=2)
    decoder, tokens = Decoder(spec).cuda(), torch.randint(spec.vocab, (8, 512), device="cuda")
    report, times = bench(decoder, batch=8, prompt=512, laws="shape.output"), []
    for start, end in ([torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(30)):
        start.record()
        with torch.no_grad():
            decoder(tokens)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    error = report.latency[0].p50_ms / statistics.median(times) - 1
    report.subjects[0].notes.append(f"Its prefill is {error:+.1%} on the time between CUDA events.")
    report.error = "That is over 3%." if abs(error) > 0.03 else None
    return report


def graph_beside_its_source():
    decodercheck.export(on_gpu("llama"), "model.onnx", laws="shape.output", profile="quick", save_to=None)
    return bench(on_gpu("llama"), "model.onnx", gate=False)


def rows():
    """Each row's name, the verdict that it must get, and the call that gets one. The slow ones come first."""
    example, triton = str(EXAMPLES / "llama.cu"), f"{EXAMPLES / 'triton_attention.py'}:kernel"
    yield "torch compiled", "pass", partial(check, compiled, profile="quick")
    for part in range(FAULT_PARTS):
        yield f"torch every fault {part + 1}/{FAULT_PARTS}", "fail", partial(every_fault, part)
    yield "torch a billion weights", "pass", large
    for dtype in DTYPES:
        yield f"cuda sanitized {dtype}", "pass", partial(check, example, dtype=dtype, sanitize=True, profile="quick")
        yield f"cuda example {dtype}", "pass", partial(check, example, dtype=dtype)
        yield f"kernel triton {dtype}", "pass", partial(check, triton, dtype=dtype)
    for name in PLANTED:
        yield f"cuda {name}", "fail", partial(planted, name, laws=["shape.finite", "cache.steps", "parity.forward"])
    yield "cuda sanitized overrun", "fail", partial(planted, "write past the end", laws="shape.output", sanitize=True)
    for name in PRESETS:
        for dtype in DTYPES:
            yield f"torch {name} {dtype}", "pass", partial(check, f"reference:{name}", dtype=dtype)
    yield "torch TF32", "pass", partial(under_tf32, llama)
    yield "torch TF32 with a fault", "fail", partial(under_tf32, FAULTS["ScaleOffByOne"].build, laws="parity")
    yield "torch diagnosis", "fail", diagnosed
    yield "torch table as a limit", "pass", partial(check, RunningSum, profile="quick")
    yield "torch table too short", "fail", partial(check, RunningSum(max_length=60), profile="quick")
    yield "torch atomic sums", "pass", partial(check, atomic, max_length=70)
    for dtype in ("float32", "bfloat16"):
        yield f"torch port {dtype}", "pass", partial(ported, dtype)
    yield "torch port with a fault", "fail", partial(ported, "bfloat16", is_faulty=True)
    yield "torch spread", "pass", spread
    yield "torch spread with a fault", "fail", partial(spread, scale=1.1, laws="parity")
    yield "torch transformers bfloat16", "pass", partial(check, llama, dtype="bfloat16")
    yield "torch finite mask", "fail", partial(check, llama, dtype="bfloat16", sdpa="cudnn", laws="causal.padded")
    ungrouped = partial(llama, num_key_value_heads=2)  # the efficient backend has no kernel for shared keys
    for backend, dtype in BACKENDS.items():
        yield f"torch {backend} {dtype}", "pass", partial(check, ungrouped, dtype=dtype, sdpa=backend)
        kernel = torch_kernels.KERNELS["sdpa"]
        yield f"kernel {backend} {dtype}", "pass", partial(check, kernel, dtype=dtype, sdpa=backend)
    yield "kernel out of bounds", "fail", partial(check, decodercheck.attention_kernel(out_of_bounds))
    for name in PRESETS:
        for dtype in DTYPES[:2]:
            yield f"onnx {name} {dtype}", "pass", partial(exported, name, dtype)
        yield f"onnx {name} TF32", "pass", partial(exported_with_tf32, name)
    faulty = FAULTS["PositionsRestart"].build
    yield "onnx with a fault", "fail", partial(decodercheck.export, faulty, "x.onnx", laws="cache", device="cuda")
    yield "bench against events", "pass", timed_as_by_events
    yield "bench torch with itself", "pass", partial(bench, llama, llama, dtype="bfloat16")
    yield "bench cuda example", "pass", partial(bench, example)
    yield "bench kernel", "pass", partial(bench, triton, dtype="float16")
    yield "bench onnx", "pass", graph_beside_its_source


def run_row(name):
    """The exit code, and the text to print."""
    wanted, run = next(row[1:] for row in rows() if row[0] == name)
    torch.set_num_threads(2)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            report = run()
        except decodercheck.DecoderCheckError as error:
            return 2, f"{name:<28}{wanted:<8}error  {error}"
    held = [result for result in report.results if result.status == "pass"]
    ratio = max((result.ratio for result in held if result.ratio), default=None)
    line = f"{name:<28}{wanted:<8}{report.verdict:<7}{len(held):<6}{f'{ratio:.1f}' if ratio else '-':<7}"
    line += f"{time.monotonic() - start:<5.0f}"
    if report.verdict != wanted:
        return 1, f"{line}\n{report}"
    evidence = [f"{each.law}: {each.evidence.description}: {each.reason}" for each in report.failures[:1]]
    notes = dict.fromkeys(note for each in (*report.subjects, *report.results) for note in each.notes)
    times = [render_latency(report.latency_of(each)).plain for each in report.subjects if report.latency]
    return 0, "\n    ".join([line, *filter(None, [report.subjects[0].runtime]), *evidence, *notes, *times])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="the rows to run, such as 'cuda*'")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count()))
    parser.add_argument("--row", help="run this one row, in this process")
    options, codes = parser.parse_args(), []
    if options.row:
        code, text = run_row(options.row)
        print(text)
        return code
    if not torch.cuda.is_available():
        print(f"torch {torch.__version__} sees no GPU.")
        return 2
    names = [name for name, *_ in rows() if any(fnmatchcase(name, glob) for glob in options.globs)]
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
    print(f"{'check':<28}{'wanted':<8}{'got':<7}{'held':<6}{'ratio':<7}seconds")
    timed = [name for name in names if name.startswith("bench")]  # which need the GPU to themselves
    for group, jobs in (([name for name in names if name not in timed], options.jobs), (timed, 1)):
        with ThreadPoolExecutor(jobs) as pool:
            commands = [[sys.executable, __file__, "--row", name] for name in group]
            run = partial(pool.submit, subprocess.run, capture_output=True, text=True)
            for row in as_completed(map(run, commands)):
                done = row.result()
                codes.append(done.returncode)
                print(done.stdout or f"{done.args[-1]} crashed:\n{done.stderr[-3000:]}\n", end="", flush=True)
    print(f"{codes.count(0)} of {len(codes)} rows got the verdict that they must")
    return 1 if set(codes) - {0, 2} else max(codes, default=2)


if __name__ == "__main__":
    sys.exit(main())
