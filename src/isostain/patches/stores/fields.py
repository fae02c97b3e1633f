"""Which fields of a WebDataset sample are its images. A field is a file's name after its first dot."""

import re
from collections.abc import Collection

from isostain.io.codecs.images import IMAGE_SUFFIXES

_ANNOTATION_PATTERN = re.compile(
    r"(^|[._-])(mask|label|seg|segmentation|inst|annotation|gt|target|output)s?\.\w+$"
)


def select_image_fields(fields: Collection[str]) -> list[str]:
    """Select the fields in an image format, except annotations such as "mask.png", or a "png" beside a "jpg"."""
    has_jpeg = any(field.lower() in ("jpg", "jpeg") for field in fields)
    return [
        field
        for field in fields
        if f".{field.lower().rpartition('.')[2]}" in IMAGE_SUFFIXES
        and not _ANNOTATION_PATTERN.search(field.lower())
        and not (has_jpeg and field.lower() == "png")
    ]
