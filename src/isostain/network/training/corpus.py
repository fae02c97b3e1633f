"""The corpus of real slides that scripts/corpus/make.py writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

UNLABELED = 255  #: in `labels.png`, beside `PIXEL_CLASSES`
Split = Literal["train", "validation"]


class Region(msgspec.Struct):
    """An image file of a slide."""

    path: str  #: relative to the slide's directory
    downsample: int  #: full-resolution pixels per pixel
    x: int  #: the origin, in full-resolution pixels
    y: int


class CorpusSlide(msgspec.Struct, kw_only=True):
    """The contents of a slide's `slide.json`. Its `labels.png` spans the overview."""

    case: str
    name: str
    stain: str  #: one of `STAINS`
    split: Split  #: the same for all slides of a case
    mpp: float
    is_mpp_recorded: bool  #: if not, `mpp` is an estimate
    white_point: list[float]  #: (3,), from 0 to 255
    overview: Region
    regions: list[Region]
    commit: str
    credit: str
    license: str


def iter_corpus(corpus_directory: Path, split: Split | None = None) -> Iterator[tuple[Path, CorpusSlide]]:
    """Yield the directory and the record of each slide in `split`, or of all slides."""
    for path in sorted(corpus_directory.glob("atlas/*/slide.json")):
        slide = msgspec.json.decode(path.read_bytes(), type=CorpusSlide)
        if split in (None, slide.split):
            yield path.parent, slide
