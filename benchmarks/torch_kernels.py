"""False alarms on torch's own kernels, over seeds."""

import argparse
import sys

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

import decodercheck

DTYPES = ("float32", "float16", "bfloat16")


def sdpa(q, k, v):
    if q.shape[2] == k.shape[2] or q.shape[2] == 1:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return functional.scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], k.shape[2]), enable_gqa=True)


def layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def rms_norm(x, weight, bias, eps):
    return functional.rms_norm(x, weight.shape, weight, eps)


KERNELS = {
    "sdpa": decodercheck.attention_kernel(sdpa, grouped=True),
    "layer_norm": decodercheck.norm_kernel(layer_norm),
    "rms_norm": decodercheck.norm_kernel(rms_norm, "rms"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=20)
    options, failures = parser.parse_args(), 0
    print(f"torch {torch.__version__} on {options.device}\n{'kernel':<12}{'dtype':<10}{'passed':<10}largest ratio")
    for name, kernel in KERNELS.items():
        for dtype in DTYPES:
            reports = [
                decodercheck.check(kernel, dtype=dtype, device=options.device, seed=seed, save_to=None)
                for seed in range(options.seeds)
            ]
            ratio = max((result.ratio for each in reports for result in each.results if result.ratio), default=0)
            passed = f"{sum(map(bool, reports))} of {len(reports)}"
            print(f"{name:<12}{dtype:<10}{passed:<10}{f'{ratio:.1f}' if ratio else '-'}", flush=True)
            for report in [each for each in reports if not each][:1]:
                print(report)
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
