"""Time a command and measure its memory. Needs Linux or macOS."""

import subprocess
import sys
from typing import NamedTuple

# A child starts with its parent's peak memory, so a small process launches the command.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e6)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float  #: the peak of the largest process
    stdout: str


def run_python(*arguments, cwd=None):
    """What a new Python process costs, with its start. If it fails, this one exits with its message."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    *output_lines, costs = process.stdout.splitlines()
    return Cost(*map(float, costs.split()), "\n".join(output_lines))


def run_isostain(*arguments, cwd=None):
    return run_python("-m", "isostain", *arguments, cwd=cwd)
