"""Time the transforms of `isostain.torch` beside torchstain's, alone and in a data loader.

    python benchmarks/training_loop.py DATA [--tiles 512] [--device cuda]

Tiles are 256² uint8 tensors cut from the images in DATA/train/camelyon17, held in memory. Each column is tiles a
second: on one thread; through a `DataLoader` with a worker for each core; and in batches of 64 on `--device`,
which is left out unless that is given. The torchstain rows need torchstain.
"""

import argparse
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from isostain import FallbackWarning, Normalizer
from isostain._shared.threads import count_workers
from isostain.io import read_image
from isostain.torch import NormalizeStain, RandomStaining, StainJitter

TILE_SIZE, BATCH = 256, 64


class Tiles(torch.utils.data.Dataset):
    def __init__(self, tiles, transform):
        self.tiles, self.transform = tiles, transform

    def __len__(self):
        return len(self.tiles)

    def __getitem__(self, index):
        return self.transform(self.tiles[index])


def cut_tiles(images, count):
    """Tiles that are mostly tissue, since torchstain fails on background."""
    rng, tiles = np.random.default_rng(0), []
    while len(tiles) < count:
        image = images[rng.integers(len(images))]
        y, x = rng.integers(len(image) - TILE_SIZE, size=2)
        if (tile := image[y : y + TILE_SIZE, x : x + TILE_SIZE])[..., 1].mean() < 170:
            tiles.append(tile)
    return torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2).contiguous()


def make_torchstain_transforms(template):
    import torchstain

    normalizer = torchstain.normalizers.MacenkoNormalizer(backend="torch")
    normalizer.fit(template)
    augmentor = torchstain.augmentors.MacenkoAugmentor(backend="torch")

    def augment_tile(tile):
        augmentor.fit(tile)
        return augmentor.augment()

    return {
        "torchstain `MacenkoNormalizer`": lambda tile: normalizer.normalize(tile, stains=False)[0],
        "torchstain `MacenkoAugmentor`": augment_tile,
    }


def measure_throughput(count, work):
    start = time.perf_counter()
    for _ in work:
        pass
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return f"{count / (time.perf_counter() - start):,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tiles", type=int, default=512)
    parser.add_argument("--device")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FallbackWarning)
    images = [read_image(path) for path in sorted((options.data / "train/camelyon17").glob("*.jpg"))]
    tiles, cores = cut_tiles(images, options.tiles), count_workers(None)
    transforms = {
        "`NormalizeStain()`": NormalizeStain(),
        "`NormalizeStain`, `macenko`": NormalizeStain(Normalizer("macenko")),
        "`NormalizeStain`, a ready map": NormalizeStain(Normalizer().mapping(images[0])),
        "`StainJitter`": StainJitter(),
        "`RandomStaining`": RandomStaining(images),
    }
    if find_spec("torchstain"):
        transforms |= make_torchstain_transforms(tiles[0])
    columns = ["Transform", "One thread", f"{cores} workers", *filter(None, [options.device])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, transform in transforms.items():
        torch.set_num_threads(1)
        transform(tiles[0])
        loader = torch.utils.data.DataLoader(
            Tiles(tiles, transform), 16, num_workers=cores, persistent_workers=True
        )
        measure_throughput(len(tiles), loader)  # starts the workers
        cells = [
            name,
            measure_throughput(len(tiles), map(transform, tiles)),
            measure_throughput(len(tiles), loader),
        ]
        if options.device:
            torch.set_num_threads(cores)
            moved = tiles.to(options.device)
            transform(moved[0])
            batches = moved.split(BATCH) if isinstance(transform, torch.nn.Module) else moved
            cells.append(measure_throughput(len(tiles), map(transform, batches)))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
