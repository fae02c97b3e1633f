"""How far the classical methods' output is from that of the peers that are installed.

    python benchmarks/agreement.py DATA

Every fourth tile of DATA/labs, DATA/nuclei/monuseg and DATA/nuclei/tnbc is normalized to another of them by
both tools. A tile's figure is the mean CIE76 ΔE between the two results.
"""

import importlib.util
import logging
import sys
from pathlib import Path

import numpy as np
from skimage.color import rgb2lab
from transform import PEERS

from isostain import Normalizer
from isostain.io import find_inputs, read_image

DIRECTORIES = ("labs", "nuclei/monuseg/images", "nuclei/tnbc/images")
PRESETS = {"torchstain macenko": "torchstain", "tiatoolbox reinhard": "tiatoolbox"}


def compute_delta_e(first, second):
    labs = [rgb2lab(image[::3, ::3].astype(np.uint8)) for image in (first, second)]
    return np.linalg.norm(labs[0] - labs[1], axis=-1).mean()


def main(data):
    logging.disable(logging.WARNING)
    tiles = [read_image(path) for path, _ in find_inputs(data / directory for directory in DIRECTORIES)[::4]]
    pairs = list(
        zip(tiles, [tiles[i] for i in np.random.default_rng(0).permutation(len(tiles))], strict=True)
    )
    print(
        f"| Peer | Preset | Median of {len(pairs)} tiles | 90th percentile | Worst |\n|---|---|---|---|---|"
    )
    for peer, make_peer in PEERS.items():
        package, method = peer.split()
        if method == "rgb2hed" or not importlib.util.find_spec(package):
            continue
        peer_outputs = [make_peer(template)(tile.copy()) for tile, template in pairs]
        for preset in dict.fromkeys([None, PRESETS.get(peer)]):
            outputs = [
                Normalizer(method, preset=preset).fit(template).transform(tile) for tile, template in pairs
            ]
            percentiles = np.percentile(
                list(map(compute_delta_e, outputs, peer_outputs, strict=True)), (50, 90, 100)
            )
            print(
                f"| {peer} | {preset or 'none'} |",
                " | ".join(f"{value:.1f}" for value in percentiles),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
