"""A check of distilgpt2, counted in its own forward passes of 128 tokens: float32, one thread, CPU time."""

import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

import decodercheck

TARGETS = {"quick": 30, "default": 300}
ROUNDS = 3


def cpu_seconds(function, *args, **kwargs):
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def main():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (1, 128))

    @torch.no_grad()
    def one_pass():
        return statistics.median(cpu_seconds(model, tokens)[0] for _ in range(5))

    met = True
    for profile, target in TARGETS.items():
        ratios = []
        for seed in range(ROUNDS):
            unit = one_pass()
            seconds, report = cpu_seconds(decodercheck.check, model, profile=profile, seed=seed)
            assert report.verdict == "pass", report
            ratios.append(seconds / unit)
        met &= statistics.median(ratios) <= target
        rounds = ", ".join(f"{ratio:.1f}" for ratio in ratios)
        print(f"{profile}: {statistics.median(ratios):.1f} passes of {unit:.3f} s (rounds {rounds}; target {target})")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
