"""Running jobs in worker processes, with each result kept as a line of JSON so that a run can resume."""

import gc
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

import decodercheck


def add_options(parser):
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rows", type=Path, help="JSON lines, appended as runs end, and resumed from")


def checked(model, **options):
    """What a row keeps of one run of the default profile."""
    start = time.perf_counter()
    try:
        report = decodercheck.check(model, save_to=None, **options)
    except Exception as error:  # one run that cannot be checked must not end the others
        row = {"verdict": "error", "failures": [], "errors": [f"{type(error).__name__}: {error}"]}
    else:
        row = {
            "verdict": report.verdict,
            "failures": [{"law": each.law, "layer": each.layer, "cause": each.cause} for each in report.failures],
            "shown": len(report.faults),
            "errors": [each.law for each in report.results if each.status == "error"],
            "raised": [note for each in report.results for note in each.notes if note.startswith("The diagnosis")],
        }
    return row | {"seconds": round(time.perf_counter() - start, 2)}


def results(run, jobs, workers, path):
    """Yield `job | run(job)` for each job, starting with those that the file already holds."""
    kept = [json.loads(line) for line in path.read_text().splitlines()] if path and path.exists() else []
    waiting = []
    for job in jobs:
        if row := next((row for row in kept if job.items() <= row.items()), None):
            yield row
        else:
            waiting.append(job)
    for row in _finished(run, waiting, workers):
        if path:
            with path.open("a") as file:
                print(json.dumps(row), file=file)
        yield row


def _prepare():
    torch.set_num_threads(1)
    gc.freeze()  # or the collector walks all of torch again and again


def _finished(run, jobs, workers):
    if workers == 1:
        _prepare()
        yield from (job | run(job) for job in jobs)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _prepare)
    try:
        futures = {pool.submit(run, job): job for job in jobs}
        yield from (futures[future] | future.result() for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)
