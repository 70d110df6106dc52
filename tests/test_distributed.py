import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import EXAMPLES, laws_with, result_of

from decodercheck import Report, read_report

SHARDED = Path(__file__).with_name("sharded.py")
CORE = ["causal.future", "causal.prefix", "parity.forward", "parity.sublayers", "parity.weights"]
# In this order, so that each decoder that leaves a rank waiting is followed by one that needs the same group.
CHECKS = {
    "cannot_be_built_on_one_rank": {},
    "by_heads": {"laws": [*CORE, "cache.steps", "residual.identity"]},
    "raises_on_one_rank": {"laws": ["shape.single_token"]},
    "by_sequence": {"laws": CORE},
    "skips_a_collective_on_one_rank": {"laws": ["shape.output"]},
    "ring": {"laws": CORE},
    "trades_unequal_parts": {"laws": ["shape.output"]},
    "ulysses": {"laws": ["parity.forward"]},
    "by_dtensors": {"laws": ["parity.forward"]},
    "by_vocabulary": {"laws": ["parity.forward"]},
    "by_sequence_with_fault": {"laws": ["parity.sublayers"]},
    "wrong_on_one_rank": {"laws": ["parity.sublayers"]},
    "sharded_twin": {"name": "by_heads", "against": "by_sequence"},
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")


def torchrun(folder, *arguments):
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *loopback, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, stdout=-1, stderr=-1) as launcher:
        try:
            return *launcher.communicate(timeout=600), launcher.returncode
        finally:
            launcher.terminate()  # it then ends its ranks, which it could not if it were killed


def test_a_script_on_every_rank(tmp_path):
    """One test, as a launch costs more than all of these checks."""
    _, errors, _ = torchrun(tmp_path, SHARDED, json.dumps({k: {"name": k} | v for k, v in CHECKS.items()}))
    assert (tmp_path / "last.json").exists(), errors
    last = {
        name: Report.model_validate(each) for name, each in json.loads((tmp_path / "last.json").read_text()).items()
    }
    assert last["alone"].verdict == "pass"
    assert last["hung"].verdict == "error" and laws_with(last["hung"], "pass") == {"shape.output"}
    assert "has not answered" in result_of(last["hung"], "parity.forward").reason
    assert not psutil.pid_exists(int((tmp_path / "rank1.pid").read_text()))

    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second

    assert "On rank 1" in (error := first.pop("cannot_be_built_on_one_rank")["error"]) and "shard-1.pt" in error
    assert "single-process twin" in first.pop("sharded_twin")["error"]
    assert "call decodercheck.check on every rank" in first.pop("unkept")
    reports = {name: Report.model_validate(fields) for name, fields in first.items()}
    for name in ("by_heads", "by_sequence", "ring", "ulysses", "by_dtensors", "by_vocabulary"):
        assert laws_with(reports[name], "pass") == set(CHECKS[name]["laws"]), name
    assert "random" in result_of(reports["by_heads"], "causal.future").regimes
    assert "random" in result_of(reports["by_dtensors"], "parity.forward").regimes
    assert not any("No output depends" in note for note in reports["ulysses"].subjects[0].notes)

    def failure(name):
        (result,) = reports[name].results
        assert result.status == "fail"
        return result

    assert failure("by_sequence_with_fault").layer == 1
    assert "IndexError: on rank 1" in failure("raises_on_one_rank").reason
    assert "rank 0 waits for allreduce" in failure("skips_a_collective_on_one_rank").reason
    assert "to send [4, 4] bytes" in failure("trades_unequal_parts").reason
    assert failure("wrong_on_one_rank").evidence.site == "head"
    assert "the results of rank 1" in reports["wrong_on_one_rank"].subjects[0].notes[-1]


def test_the_command_reports_a_missing_all_reduce_once(tmp_path):
    targets = f"{SHARDED}:starts_its_own_group", "--against", f"{EXAMPLES / 'parallel.py'}:twin"
    options = "--profile", "quick", "--law", "parity.sublayers", "--json", "report.json"
    output, errors, _ = torchrun(tmp_path, "-m", "decodercheck", "check", *targets, *options)
    assert output.count("FAIL parity.sublayers") == 1
    assert errors.count("exitcode  : 1 ") == 2
    (result,) = read_report(tmp_path / "report.json").results
    assert result.evidence.site.startswith("layer 1, self-attention")
    assert result.evidence.replay.startswith("torchrun --nproc-per-node 2 -m decodercheck replay")


@pytest.mark.lengthy
def test_a_training_script_can_start_its_group_after_a_check(tmp_path):
    Path("train.py").write_text(
        "import decodercheck, torch.distributed as dist\n"
        "assert decodercheck.check('reference:gpt2', laws='shape.output', profile='quick')\n"
        "dist.init_process_group('gloo'), dist.barrier(), dist.destroy_process_group()"
    )
    _, errors, code = torchrun(tmp_path, "train.py")
    assert code == 0, errors
