"""Classify the stain of screened tissue, and explain why a source cannot be measured."""

import re
from collections.abc import Collection

import numpy as np

from isostain.color.pixels import Bytes, Floats
from isostain.errors import InputError, NoTissueError, OtherStainError, UnmeasurableError
from isostain.tissue.classes import IMAGE_FAULTS, PEN, STAIN_CLASSES, STAINS, Stain
from isostain.tissue.features import BLOCK_SIZE
from isostain.tissue.screening import is_tissue

#: The probability at which an expected stain is accepted. scripts/derive_tissue_thresholds.py derives it.
MIN_STAIN_PROBABILITY = 0.09
_MAX_BLANK_COVERAGE = 0.25  # an image with a larger fraction of tissue or pen is not blank
# Dust is misclassified as a few blocks of tissue, with no confident stain class.
_MAX_DEBRIS_BLOCK_COUNT = 24
_MAX_DEBRIS_PROBABILITY = 0.9


def parse_stain(name: str) -> Stain:
    """Parse `name` as a stain family. Case and punctuation are ignored, so "he" is H&E."""
    for stain in STAINS:
        if re.sub(r"[\W_]", "", stain).lower() == re.sub(r"[\W_]", "", str(name)).lower():
            return stain
    raise InputError(f"unknown stain {name!r}: choose from {', '.join(STAINS)}")


def choose_stain(stain_probabilities: Floats, accepted_stains: Collection[Stain]) -> Stain:
    """Return the most probable of `accepted_stains`, preferring H&E if it reaches `MIN_STAIN_PROBABILITY`.

    If none reaches that probability, raises `UnmeasurableError` that names the predicted class.
    """
    probabilities = dict(zip(STAIN_CLASSES, stain_probabilities.tolist(), strict=True))
    if candidates := [stain for stain in accepted_stains if probabilities[stain] >= MIN_STAIN_PROBABILITY]:
        return "H&E" if "H&E" in candidates else max(candidates, key=probabilities.__getitem__)
    predicted_class = max(probabilities, key=probabilities.__getitem__)
    if predicted_class in IMAGE_FAULTS:
        raise UnmeasurableError(IMAGE_FAULTS[predicted_class])
    descriptions = {str(stain): description for stain, description in STAINS.items()}
    raise OtherStainError(
        f"it is not {' or '.join(accepted_stains)}: it looks like {descriptions[predicted_class]}"
    )


def predict_stain_class(stain_probabilities: Floats) -> str:
    """Return "H&E" if `choose_stain` would accept it, and otherwise the most probable of `STAIN_CLASSES`."""
    is_h_and_e = stain_probabilities[STAIN_CLASSES.index("H&E")] >= MIN_STAIN_PROBABILITY
    return "H&E" if is_h_and_e else STAIN_CLASSES[stain_probabilities.argmax()]


def is_debris(tissue_block_count: int, block_count: int, stain_probabilities: Floats) -> bool:
    """Return whether the detected tissue is only a few specks on the background, with no confident stain class."""
    return tissue_block_count < min(_MAX_DEBRIS_BLOCK_COUNT, _MAX_BLANK_COVERAGE * block_count) and bool(
        stain_probabilities.max() < _MAX_DEBRIS_PROBABILITY
    )


def make_insufficient_tissue_error(block_classes: Bytes, pixel_count: float) -> UnmeasurableError:
    """Explain why sources with these `block_classes` and a total of `pixel_count` pixels have too little tissue."""
    if pixel_count < BLOCK_SIZE**2:
        return NoTissueError()
    if np.mean(is_tissue(block_classes)) > _MAX_BLANK_COVERAGE:
        return UnmeasurableError("it has too little tissue")
    if np.mean(block_classes == PEN) > _MAX_BLANK_COVERAGE:
        return UnmeasurableError("it shows pen or ink, and too little clear tissue")
    return NoTissueError()
