"""The whole of a check, against the time that it spends inside the subject and its copies. One thread, CPU time."""

import runpy
import statistics
import sys
import time
from collections import Counter
from functools import wraps
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import decodercheck

TINY_GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples/tiny_gpt.py"))["build"]
ROUNDS = 3


def tiny_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=256, **sizes))


def distilgpt2():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)


SUBJECTS = {"tiny_gpt": (TINY_GPT, 2.0), "a tiny Llama": (tiny_llama, 2.0), "distilgpt2": (distilgpt2, 1.25)}


class Inside:
    """Counts the outermost calls of a module and its parts, its `generate`, and backward passes from its outputs."""

    def __init__(self, model):
        self.totals, self.depth, self.is_last = Counter(), 0, False
        self.parts, self.originals = set(map(id, model.modules())), []
        self.methods = [(torch.nn.Module, "_call_impl"), (torch.autograd, "backward")]
        self.methods += [(type(model), "generate")] * hasattr(model, "generate")

    def timed(self, function):
        @wraps(function)
        def call(first, *args, **kwargs):
            if not self.depth and isinstance(first, torch.nn.Module):
                self.is_last = id(first) in self.parts  # or it is the reference
            counts, start = self.is_last and not self.depth, time.process_time()
            self.depth += 1
            try:
                return function(first, *args, **kwargs)
            finally:
                self.depth -= 1
                self.totals.update({"seconds": time.process_time() - start, "calls": 1} if counts else {})

        return call

    def __enter__(self):
        self.originals = [getattr(*method) for method in self.methods]
        for method, original in zip(self.methods, self.originals, strict=True):
            setattr(*method, self.timed(original))
        return self.totals

    def __exit__(self, *_):
        for method, original in zip(self.methods, self.originals, strict=True):
            setattr(*method, original)


def main() -> int:
    torch.set_num_threads(1)
    met = True
    for name, (build, target) in SUBJECTS.items():
        torch.manual_seed(0)
        model, ratios = build(), []
        for seed in range(ROUNDS):
            with Inside(model) as inside:
                start = time.process_time()
                report = decodercheck.check(model, seed=seed, save_to=None)
                whole = time.process_time() - start
            assert report, report
            ratios.append(whole / inside["seconds"])
        met &= (ratio := statistics.median(ratios)) <= target
        rounds = ", ".join(f"{each:.2f}" for each in ratios)
        print(
            f"{name}: {ratio:.2f} (rounds {rounds}; target {target}); {inside['calls']} calls, {whole:.1f} s in all",
            flush=True,
        )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
