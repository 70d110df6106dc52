"""Every measurement, each in a process of its own. The exit code is 1 if any misses its target."""

import subprocess
import sys

WITH_PEERS = ("export", "graphs")
ALONE = ("passes", "overhead", "startup", "workers", "scaling", "memory")

missed = []
for name in (*ALONE, *WITH_PEERS):
    print(f"\n{name}", flush=True)
    if subprocess.call([sys.executable, "-m", f"{__package__}.{name}", *sys.argv[1:] * (name in WITH_PEERS)]):
        missed.append(name)
print(f"\nMissed: {', '.join(missed) or 'none'}")
sys.exit(bool(missed))
