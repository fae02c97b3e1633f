"""Copy the training images and annotations of the smaller public sets."""

import json
import re
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from clone import Clone

VALIDATION_MODULUS = 5  # one slide in so many is held out


class ImageSet(NamedTuple):
    repository: str
    commit: str
    pattern: str  #: matches the paths to copy. Its first group, if it has one, identifies the slide
    credit: str
    license: str
    excluded_list: str | None = None  #: a file that names the images of the set's own test split


IMAGE_SETS = {
    "puma": ImageSet(
        "NgHngK/PUMA-Track-2-Melanoma-Nuclei-Detection-Classification",
        "02c541bf",
        r"Exploration_8[^/]*/INPUTS/QUICK_BENCHMARK/Dataset/.*set_(\w+_roi_\d+).*",
        "PUMA, Schuiveling et al. 2025",
        "CC0",
    ),
    "brca": ImageSet(
        "TopoXLab/Dataset-BRCA-M2C",
        "90e59541",
        r"(?:images|labels)/(TCGA-\w+-\w+).*",
        "BRCA-M2C, Abousamra et al. 2021",
        "BSD-3-Clause",
        "brca_ds_test.txt",
    ),
    "amonuseg": ImageSet(
        "zerouaoui/AMONUSEG",
        "5614bf5c",
        r"AMONuSeg/(Breast|Skin|Cervical|Inguinal)(?: Masks|/Masks)?/[^/]+",
        "AMONuSeg, Zerouaoui et al. 2024",
        "MIT",
    ),
    "atnorm": ImageSet(
        "DeepMicroscopy/AMi-Br_Benchmark",
        "3acf4dad",
        r"AtNorM-(?:MD|Br)/.*\.png",
        "AtNorM-MD and AtNorM-Br, Banerjee et al. 2025",
        "MIT",
    ),
    "pen": ImageSet(
        "smujiang/WSIPenMarkingRemoval",
        "8451813b",
        r"img_samples/.*_pairs\.jpg",
        "Pen marking pairs, Jiang et al. 2020",
        "MIT",
    ),
}


def copy_image_set(image_set: ImageSet, clone: Clone, directory: Path) -> None:
    """Write `directory`/SPLIT/SLIDE/, then `source.json`. A set without slide names is all in the training split."""
    excluded = clone.read_file(image_set.excluded_list).decode().split() if image_set.excluded_list else []
    excluded_slides = {re.fullmatch(image_set.pattern, f"images/{name}")[1] for name in excluded}
    matches = [match for path in clone.object_ids if (match := re.fullmatch(image_set.pattern, path))]
    for match, contents in zip(matches, clone.read_files([match[0] for match in matches]), strict=True):
        slide, source = match[1] if match.groups() else "", PurePosixPath(match[0])
        if slide not in excluded_slides:
            split = (
                "validation" if slide and zlib.crc32(slide.encode()) % VALIDATION_MODULUS == 0 else "train"
            )
            path = directory / split / (slide or "-".join(source.parent.parts)) / source.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
    (directory / "source.json").write_text(json.dumps(image_set._asdict() | {"commit": clone.commit}))
