"""Draw a bounded sample of tissue from arrays, image files and slides."""

from isostain.tissue.sampling.sample import Sample, SamplingGrid, sample_tissue
from isostain.tissue.sampling.sources import SourceLike, Sources, get_source_name, iter_sources, list_sources

__all__ = [
    "Sample",
    "SamplingGrid",
    "SourceLike",
    "Sources",
    "get_source_name",
    "iter_sources",
    "list_sources",
    "sample_tissue",
]
