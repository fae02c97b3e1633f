"""Time `Normalizer.transform` for every method, beside the peers that are installed, in megapixels a second.

    python benchmarks/transform.py DATA [--only NAME...] [--cases NAME...] [--workers N]

Images are assembled from DATA/train/camelyon17 and DATA/train/brecahad, and each call gets a new one.
A figure is the median of a few calls, and includes measuring the image. Peers take only 8-bit images, one at a
time; "fails" means that one raised an error.
"""

import argparse
import importlib.util
import logging
import sys
import time
import types
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isostain import Normalizer, separate_stains
from isostain.io import find_inputs, read_image
from isostain.methods import METHODS

BLOCK_SIZE = 512
MIN_SECONDS = 0.25  # seconds of calls for one figure


class Case(NamedTuple):
    shape: tuple[int, ...]  # before the color axis
    dtype: type = np.uint8
    background_fraction: float = 0.0


CASES = {
    "64²": Case((64, 64)),
    "256²": Case((256, 256)),
    "64 × 224²": Case((64, 224, 224)),
    "1388×1040": Case((1040, 1388)),
    "4096²": Case((4096, 4096)),
    "16-bit 1024²": Case((1024, 1024), np.uint16),
    "float 1024²": Case((1024, 1024), np.float32),
    "90% background 2048²": Case((2048, 2048), background_fraction=0.9),
}


def make_image(sources, case, rng):
    *batch, height, width = case.shape
    if batch:
        return np.stack(
            [make_image(sources, case._replace(shape=(height, width)), rng) for _ in range(*batch)]
        )
    image = np.empty((height, width, 3), np.uint8)
    size = min(BLOCK_SIZE, height)
    for top, left in np.ndindex(-(-height // size), -(-width // size)):
        source = sources[rng.integers(len(sources))]
        y, x = rng.integers(np.array(source.shape[:2]) - size)
        block = image[top * size :, left * size :][:size, :size]
        block[:] = source[y : y + len(block), x : x + block.shape[1]]
    background = image[: round(case.background_fraction * height)]
    background[:] = rng.integers(241, 246, background.shape, np.uint8)
    if case.dtype == np.uint8:
        return image
    return image * np.uint16(257) if case.dtype == np.uint16 else image / np.float32(255)


def make_tiatoolbox(method, template):
    # Its packages' __init__ files import deep-learning libraries that stain normalization does not need.
    package_directory = Path(importlib.util.find_spec("tiatoolbox").origin).parent
    for name in ("tiatoolbox.tools", "tiatoolbox.utils"):
        package = sys.modules.setdefault(name, types.ModuleType(name))
        package.__path__ = [str(package_directory / name.partition(".")[2])]
    from tiatoolbox.tools.stainnorm import get_normalizer

    normalizer = get_normalizer(method)
    normalizer.fit(template.copy())
    return normalizer.transform


def make_torchstain(template):
    import torch
    from torchstain import normalizers

    normalizer = normalizers.MacenkoNormalizer(backend="torch")
    normalizer.fit(torch.from_numpy(template).permute(2, 0, 1))
    return lambda image: normalizer.normalize(torch.from_numpy(image).permute(2, 0, 1), stains=False)[
        0
    ].numpy()


def make_histogram_matcher(template):
    from skimage import exposure

    return partial(exposure.match_histograms, reference=template, channel_axis=-1)


def make_rgb2hed(_template):
    from skimage import color

    return color.rgb2hed


PEERS = {
    "torchstain macenko": make_torchstain,
    **{
        f"tiatoolbox {name}": partial(make_tiatoolbox, name)
        for name in ("macenko", "vahadane", "ruifrok", "reinhard")
    },
    "skimage histogram": make_histogram_matcher,
    "skimage rgb2hed": make_rgb2hed,
}


def apply_to_each(function, images):
    return [function(image) for image in images] if images.ndim == 4 else function(images)


def measure_speed(function, images):
    seconds = []
    for image in images:
        image = image.copy()  # TIAToolbox writes into its input
        start = time.perf_counter()
        function(image)
        seconds.append(time.perf_counter() - start)
        if sum(seconds) > MIN_SECONDS and len(seconds) >= (3 if seconds[0] < 4 * MIN_SECONDS else 1):
            break
    throughput = images[0].size / 3e6 / np.median(seconds)
    return f"{throughput:.0f}" if throughput >= 10 else f"{throughput:.1f}"


def measure_peer_speed(function, images):
    if images[0].dtype != np.uint8:
        return "–"
    try:
        return measure_speed(partial(apply_to_each, function), images)
    except ValueError, RuntimeError, IndexError:
        return "fails"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="rows whose name holds one of these")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:5], metavar="NAME")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sources = [
        read_image(path)
        for path, _ in find_inputs(args.data / "train" / name for name in ("camelyon17", "brecahad"))[::2]
    ]
    template, rng = sources[-1][:768, :768].copy(), np.random.default_rng(0)
    images = {
        name: [
            make_image(sources, CASES[name], rng)
            for _ in range(np.clip(2**23 // np.prod(CASES[name].shape), 3, 41))
        ]
        for name in args.cases
    }

    def is_selected(name):
        return not args.only or any(part in name for part in args.only)

    print("| MP/s |", " | ".join(images), "|\n|" + "---|" * (len(images) + 1))
    ours = {
        name: Normalizer(name, workers=args.workers).fit(template).transform
        for name in METHODS
        if is_selected(name)
    }
    if is_selected("separate_stains"):
        ours["separate_stains"] = partial(separate_stains, stains="H&E-DAB", workers=args.workers)
    for name, function in ours.items():
        for dtype in {CASES[case].dtype for case in images}:  # compiles before the clock starts
            function(make_image(sources, Case((1024, 1024), dtype), rng))
        print(
            f"| `{name}` |",
            " | ".join(measure_speed(function, case) for case in images.values()),
            "|",
            flush=True,
        )
    for name, make_peer in PEERS.items():
        if is_selected(name) and importlib.util.find_spec(name.split()[0]):
            function = make_peer(template)
            function(template.copy())
            cells = (measure_peer_speed(function, case) for case in images.values())
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
