"""Ruifrok and Johnston (2001): the stain vectors are given, and only the stains' strengths are measured."""

from functools import lru_cache

from isostain.color.pixels import Floats
from isostain.color.stains import Vectors
from isostain.methods.deconvolution import Deconvolution, StainsOption, parse_stain_pair

_parse_cached = lru_cache(maxsize=16)(parse_stain_pair)


class Ruifrok(Deconvolution, frozen=True, kw_only=True):
    stains: StainsOption = "H&E"

    def __post_init__(self) -> None:
        super().__post_init__()
        _parse_cached(self.stains)

    def find_vectors(self, density: Floats) -> Vectors:
        return _parse_cached(self.stains).copy()
