"""Parity between two ONNX files, our export and optimum's, beside Polygraphy on the very same calls.

All is in CPU time on one thread, with the sides in turn. The peers are installed apart, in the folder given.
The target is held against Polygraphy's command line, which compares two files by saving one's outputs. Its Python API
needs a script but saves nothing, so it is shown too. Either compares every output, with a tolerance that passes.
"""

import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import decodercheck

from .export import LAWS, PARITY, arguments, by_optimum, by_us, cpu_time, in_turn, installed

TARGET, OURS, THEIRS, TOLERANCE = 0.5, "ours/model.onnx", "theirs/model.onnx", 1e3
LOADER = """
import pickle

def load_data():
    with open("calls.pickle", "rb") as file:
        return pickle.load(file)
"""
SCRIPT = f"""
from loader import load_data
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, SimpleCompareFunc

results = Comparator.run([OnnxrtRunner(SessionFromOnnx(path)) for path in {[OURS, THEIRS]}], data_loader=load_data())
assert Comparator.compare_accuracy(results, compare_func=SimpleCompareFunc(atol={TOLERANCE}))
"""


def record_calls(folder):
    """Those that the laws make of the subject, and not those that prove how it is called."""
    from decodercheck.adapters.graph.graph import DTYPES
    from decodercheck.adapters.graph.runtime import Runner, as_tensor

    calls, laws, run = [], [], Runner.run

    def recording(runner, feeds, *more):
        if laws and str(runner.session._model_path).endswith(OURS):
            calls.append({name: as_tensor(each).to(DTYPES[runner.types[name]]).numpy() for name, each in feeds.items()})
        return run(runner, feeds, *more)

    with mock.patch.object(Runner, "run", recording):
        report = decodercheck.check(
            folder / OURS, against=folder / THEIRS, laws=LAWS, progress=lambda law, *_: laws.append(law)
        )
    assert report and calls, report
    (folder / "calls.pickle").write_bytes(pickle.dumps(calls))
    (folder / "loader.py").write_text(LOADER)
    tokens = sum(call["input_ids"].size for call in calls)
    return f"{sum(result.cases for result in report.results)} cases, {len(calls)} calls, {tokens} tokens"


def by_polygraphy(folder, peer):
    run = [f"{peer['PYTHONPATH']}/bin/polygraphy", "run", "--onnxrt", "--data-loader-script=loader.py"]
    saving = cpu_time([*run, THEIRS, "--save-outputs=theirs.json"], folder, peer)
    return saving + cpu_time([*run, OURS, "--load-outputs=theirs.json", f"--atol={TOLERANCE}"], folder, peer)


def main() -> int:
    given = arguments(__doc__)
    peer = installed(given.peers / "polygraphy", ["polygraphy==0.53.6"])
    with tempfile.TemporaryDirectory() as folder:
        by_us(given.model, folder)
        by_optimum(given.model, folder, given.peers)
        print(f"{given.model}: {record_calls(Path(folder))}", flush=True)
        check = ["-m", "decodercheck", "check", OURS, f"--against={THEIRS}", *PARITY]
        sides = {
            "decodercheck check": partial(cpu_time, check, folder),
            "polygraphy run": partial(by_polygraphy, folder, peer),
            "Polygraphy's Python API": partial(cpu_time, ["-c", SCRIPT], folder, peer),
        }
        ours, theirs, scripted = in_turn(given.rounds, sides)
    print(f"  ratio {ours / theirs:.2f} (target {TARGET}), and {ours / scripted:.2f} to the Python API")
    return 0 if ours / theirs <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
