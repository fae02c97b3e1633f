"""Time commands in the first run after an install, and later.

    python benchmarks/start.py DATA

The inputs are DATA/slides/CMU-1-Small-Region.svs and a 2048² field of DATA/train/camelyon17.
A first run starts with no compiled kernels.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = {
    "`normalize`, a slide of 7 MP": "normalize case.svs -o out.ome.tif --overwrite",
    "`normalize`, a JPEG of 2048²": "normalize field.jpg -o out.jpg --overwrite",
    "`nuclei`, that JPEG": "nuclei field.jpg -o nuclei.geojson --mpp 0.5 --overwrite",
}


def time_commands(data):
    print("| `isostain` | First run, s | Later, s |\n|---|---|---|")
    for name, command in COMMANDS.items():
        with tempfile.TemporaryDirectory() as directory:
            shutil.copyfile(min(data.glob("train/camelyon17/*.jpg")), Path(directory, "field.jpg"))
            shutil.copyfile(data / "slides/CMU-1-Small-Region.svs", Path(directory, "case.svs"))
            seconds = []
            for _ in range(3):
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "isostain", *command.split()],
                    cwd=directory,
                    env=os.environ | {"NUMBA_CACHE_DIR": f"{directory}/kernels"},
                    check=True,
                    capture_output=True,
                )
                seconds.append(time.perf_counter() - start)
        print(f"| {name} | {seconds[0]:.1f} | {min(seconds[1:]):.1f} |", flush=True)


if __name__ == "__main__":
    time_commands(Path(sys.argv[1]))
