"""Time `isostain evaluate` and `normalize --report` beside `isostain normalize`, and measure their memory.

    python benchmarks/evaluate.py DATA [--tiles 1000] [--large 10000]

Tiles are 256² JPEGs cut from the images in DATA/train/camelyon17, in five directories. The run with masks is the
evaluation without `frst`, which made those masks beforehand. Times are of whole commands, with Python's start;
the processor time shows what is left when more cores are added. Needs Linux or macOS, for the peak memory.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from meter import run_isostain

from isostain import segment_nuclei
from isostain.io import find_inputs, read_image, write_image

TILE_SIZE, DISTINCT_TILE_COUNT, GROUP_COUNT = 256, 120, 5
COMMANDS = {
    "normalize": "normalize tiles --keep-unnormalized",
    "normalize --report": "normalize tiles --keep-unnormalized --report",
    "evaluate, with masks": "evaluate tiles --mpp 0.5 --masks masks",
    "evaluate, with frst": "evaluate tiles --mpp 0.5",
}


def cut_tiles(data: Path, directory: Path) -> None:
    images = [read_image(path) for path, _ in find_inputs([data / "train" / "camelyon17"])]
    rng, tile_count = np.random.default_rng(0), 0
    while tile_count < DISTINCT_TILE_COUNT:
        image = images[tile_count % len(images)]
        y, x = rng.integers(np.subtract(image.shape[:2], TILE_SIZE))
        tile = image[y : y + TILE_SIZE, x : x + TILE_SIZE, :3]
        if (tile[..., 1] < 200).mean() > 0.3:
            write_image(directory / f"{tile_count}.jpg", tile)
            write_image(
                directory / f"{tile_count}.png",
                segment_nuclei(tile, mpp=0.5, method="frst").mask * np.uint8(255),
            )
            tile_count += 1


def link_cohort(originals: Path, directory: Path, count: int) -> None:
    for index in range(count):
        for kind, suffix in (("tiles", "jpg"), ("masks", "png")):
            path = directory / kind / f"lab_{index % GROUP_COUNT}" / f"{index}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(originals / f"{index % DISTINCT_TILE_COUNT}.{suffix}")


def measure_command(arguments: str, directory: Path) -> tuple[float, float, float, float]:
    """Seconds on the clock and of the processors, peak memory in MB, and the report's size in MB."""
    with tempfile.TemporaryDirectory(dir=directory) as out:
        cost = run_isostain(*arguments.split(), "-o", out, cwd=directory)
        size = sum(path.stat().st_size for path in Path(out).glob("*.html"))
    return cost.seconds, cost.processor_seconds, cost.megabytes, size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tiles", type=int, default=1000)
    parser.add_argument("--large", type=int, default=10_000, help="0 skips the large cohort")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cut_tiles(options.data, Path(scratch))
        print("| Command | Tiles | Seconds | × normalize | Processor seconds | Peak MB | Report MB |")
        print("|---|---|---|---|---|---|---|")
        runs = [(10, list(COMMANDS)), (options.tiles, list(COMMANDS)), (options.large, list(COMMANDS)[::2])]
        for run_index, (count, names) in enumerate(runs):
            directory = Path(scratch, str(run_index))
            link_cohort(Path(scratch), directory, count)
            results = {name: measure_command(COMMANDS[name], directory) for name in names if count}
            if run_index == 0:  # the first only compiles
                continue
            for name, (seconds, processor, memory, size) in results.items():
                ratio = seconds / results["normalize"][0]
                cells = f"{seconds:.1f} | {ratio:.1f} | {processor:.1f} | {memory:.0f} | {size:.1f}"
                print(f"| {name} | {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
