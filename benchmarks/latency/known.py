"""The median that is reported, against a latency that is known."""

import sys

import decodercheck

from .subjects import Paced

MOST_ERROR = 0.03


def main():
    errors = []
    for prefill, step in ((0.001, 0.0005), (0.02, 0.004), (0.2, 0.05)):
        report = decodercheck.bench(Paced(prefill, step), prompt=16, laws="shape.output")
        for row, known in zip(report.latency, (prefill, step), strict=True):
            errors.append(row.p50_ms / (1000 * known) - 1)
            print(f"{row.phase:<8}known {1000 * known:g} ms, median {row.p50_ms:.4f} ms, off by {errors[-1]:+.2%}")
    return int(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
