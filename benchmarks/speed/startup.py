"""What it costs to check nothing: `--help` against `import torch`, and pytest with and without the plugin.

The two of a pair take turns, each in a new process, with bytecode cached as it is after an install. No other pytest
plugin is loaded, and the run is one empty test, so nothing dilutes the plugin's share. Any usual run searches the entry
points, and so does -p, so the baseline loads a module with no hooks.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PYTEST = ["-m", "pytest", "-q"]
PAIRS = {  # ours, the baseline, rounds, and the target for their ratio
    "--help / import torch": (["-m", "decodercheck", "--help"], ["-c", "import torch"], 7, 0.2),
    "pytest with the plugin / without": ([*PYTEST, "-p", "decodercheck"], [*PYTEST, "-p", "keyword"], 60, 1.05),
}


def cost(arguments, folder):
    """Seconds by the clock, and of CPU."""
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime


def main() -> int:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
        Path(folder, "test_nothing.py").write_text("def test_nothing():\n    pass\n")
        for name, (ours, baseline, rounds, target) in PAIRS.items():
            _, *pairs = [(cost(ours, folder), cost(baseline, folder)) for _ in range(1 + rounds)]  # the first warms up
            clock, cpu = (statistics.median(first[kind] / second[kind] for first, second in pairs) for kind in (0, 1))
            seconds = " / ".join(f"{statistics.median(pair[side][0] for pair in pairs):.3f} s" for side in (0, 1))
            print(f"{name}: {clock:.3f} (target {target}); {seconds}; by CPU time {cpu:.3f}", flush=True)
            met &= clock <= target
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
