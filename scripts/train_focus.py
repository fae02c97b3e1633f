"""Train the focus network. It takes about 10 minutes on one core.

    python scripts/train_focus.py CORPUS DATA src/isostain/network/focus.onnx

docs/model-card.md describes CORPUS and DATA.
"""

import argparse
import logging
from pathlib import Path

import torch

from isostain.network.training.focus.crops import make_pairs
from isostain.network.training.focus.train import train_network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("isostain").setLevel(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    args.output.write_bytes(train_network(make_pairs(args.corpus, args.data)))
