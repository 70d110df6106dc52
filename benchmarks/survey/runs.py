"""One architecture's run, and what a row keeps of it."""

import time
import warnings

import transformers

import decodercheck
from decodercheck.adapters.errors import AdapterError, describe
from decodercheck.adapters.hf.tiny import build_tiny


def run(job):
    transformers.logging.set_verbosity_error()
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        row = _outcome(job["architecture"], job["profile"])
    return {"held": [], "failures": [], "skipped": {}, "why": None} | row | {"seconds": _since(start)}


def _since(start):
    return round(time.perf_counter() - start, 2)


def _outcome(architecture, profile):
    try:
        config = transformers.AutoConfig.for_model(architecture)
    except Exception as error:
        return {"verdict": "error", "why": f"Its default config is invalid: {describe(error)}"}
    try:
        report = decodercheck.check(build_tiny(config), profile=profile, save_to=None)
    except (AdapterError, decodercheck.DecoderCheckError) as error:
        return {"verdict": "error", "why": str(error)}
    except Exception as error:  # one crash must not end the other runs
        return {"verdict": "crash", "why": describe(error)}
    return _summary(report)


def _summary(report):
    def having(status):
        return [result for result in report.results if result.status == status]

    ran = {result.family for result in report.results if result.status != "skip"}
    troubled = {result.family for result in having("fail") + having("error")}
    return {
        "verdict": report.verdict,
        "held": sorted({result.family for result in having("pass")} - troubled),
        "failures": [{"law": each.law, "observed": _observed(each)} for each in having("fail")],
        "skipped": {each.family: each.reason for each in reversed(having("skip")) if each.family not in ran},
        "why": report.error or next((f"{each.law}: {each.reason}" for each in having("error")), None),
    }


def _observed(result):
    return f"{result.evidence.description}: {result.evidence.observed}" if result.evidence else result.reason
