"""Build the training corpus from local git clones of public data sets.

    python scripts/corpus/make.py CLONES CORPUS

CLONES holds a clone, named like its repository, of each set in image_sets.py and of github.com/pathologyatlas/CASE
for each case in atlas.csv. The Atlas takes over 100 GB, so clone some cases, run this, delete them, and repeat:
finished slides are kept, and missing clones are listed. Delete a slide's `labels.png` to label it again.
"""

import argparse
import csv
import json
import zlib
from pathlib import Path

import msgspec
import numpy as np
from atlas import DeepZoomSlide, cut_slide
from clone import Clone
from image_sets import IMAGE_SETS, copy_image_set
from PIL import Image
from teacher import estimate_white_point, label_overview

from isostain.network.training.corpus import CorpusSlide, iter_corpus

DEFAULT_MPP = 0.25  # if a slide records none; it may really be 0.5
Image.MAX_IMAGE_PIXELS = None


def add_slide(clone: Clone, row: dict[str, str], directory: Path) -> None:
    slide = DeepZoomSlide(clone, row["slide"])
    recorded_mpp, rng = slide.read_mpp(), np.random.default_rng([0, zlib.crc32(directory.name.encode())])
    directory.mkdir(parents=True, exist_ok=True)
    overview, *regions = cut_slide(slide, recorded_mpp or DEFAULT_MPP, rng, directory)
    record = CorpusSlide(
        case=row["case"],
        name=row["slide"],
        stain=row["stain"],
        split=row["split"],
        mpp=recorded_mpp or DEFAULT_MPP,
        is_mpp_recorded=bool(recorded_mpp),
        white_point=estimate_white_point(np.asarray(Image.open(directory / overview.path))).tolist(),
        overview=overview,
        regions=regions,
        commit=clone.commit,
        credit="Pathology Atlas, Balci and contributors",
        license="CC BY 4.0; cases MIT",
    )
    (directory / "slide.tmp").write_bytes(msgspec.json.encode(record))
    (directory / "slide.tmp").replace(directory / "slide.json")  # last, since it marks the slide as finished


def make_corpus(clones_directory: Path, corpus_directory: Path) -> None:
    missing = set()
    for name, image_set in IMAGE_SETS.items():
        clone_directory = clones_directory / image_set.repository.split("/")[1]
        if (corpus_directory / name / "source.json").exists():
            continue
        if clone_directory.exists():
            copy_image_set(image_set, Clone(clone_directory, image_set.commit), corpus_directory / name)
        else:
            missing.add(image_set.repository)

    for row in csv.DictReader(Path(__file__).with_name("atlas.csv").read_text().splitlines()):
        directory = corpus_directory / "atlas" / f"{row['case']}.{row['slide']}"
        if (directory / "slide.json").exists():
            continue
        if (clones_directory / row["case"]).exists():
            add_slide(Clone(clones_directory / row["case"], row["commit"]), row, directory)
        else:
            missing.add(f"pathologyatlas/{row['case']}")

    reviews = json.loads(Path(__file__).with_name("review.json").read_text())
    for directory, slide in iter_corpus(corpus_directory):
        if not (directory / "labels.png").exists():
            overview = Image.open(directory / slide.overview.path)
            labels = label_overview(overview, slide.stain, reviews.get(directory.name, {}))
            Image.fromarray(labels).save(directory / "labels.tmp", "PNG")
            (directory / "labels.tmp").replace(directory / "labels.png")
    print(f"{len(missing)} clones are missing", *sorted(missing), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("corpus", type=Path)
    args = parser.parse_args()
    make_corpus(args.clones, args.corpus)
