"""Read and write images and slides."""

from isostain.io.codecs.bit_depth import default_bit_depth
from isostain.io.codecs.images import IMAGE_SUFFIXES, read_image, read_stored_image, write_image
from isostain.io.codecs.metadata import is_normalized
from isostain.io.codecs.pixel_size import read_metadata_mpp
from isostain.io.files.atomic import atomic_output
from isostain.io.files.discovery import SLIDE_SUFFIXES, find_inputs
from isostain.io.files.protection import check_outputs
from isostain.io.slides.base import Level, Slide
from isostain.io.slides.opening import confirm_mpp, is_slide, open_slide

__all__ = [
    "IMAGE_SUFFIXES",
    "SLIDE_SUFFIXES",
    "Level",
    "Slide",
    "atomic_output",
    "check_outputs",
    "confirm_mpp",
    "default_bit_depth",
    "find_inputs",
    "is_normalized",
    "is_slide",
    "open_slide",
    "read_image",
    "read_metadata_mpp",
    "read_stored_image",
    "write_image",
]
