"""Validation of `save_maps`, for the jobs that take it."""

from isostain._shared.result import Result
from isostain.normalization.normalizer import Normalizer


def check_maps_can_be_saved(normalizer: Normalizer) -> None:
    """Raise before any input is read if the method's maps are not look-up tables, as in `dcgmm-spatial`."""
    normalizer.method.build_map(Result(normalizer.reference), normalizer.reference).as_stain_map()
