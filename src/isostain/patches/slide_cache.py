"""An LRU cache of open slides and their maps."""

import gc
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from isostain.color.pixels import Bytes
from isostain.errors import InputError
from isostain.io import Slide, open_slide
from isostain.io.codecs.bit_depth import default_bit_depth, get_default_bit_depth
from isostain.io.files.manifest_rows import FileSignature, get_file_signature
from isostain.maps.stain_map import PixelMap
from isostain.patches.layout import PatchLayout

# Reference cycles keep a closed TIFF's tile index (megabytes) alive; automatic collection lags by hundreds of slides.
_CLOSED_PER_COLLECTION = 32


class SlideEntry(NamedTuple):
    """The state that is kept for a slide while it is closed."""

    path: Path
    signature: FileSignature  #: of the file that was measured
    layout: PatchLayout
    make_map: (
        Callable[[], PixelMap] | None
    )  #: builds it from a profile or a file, both far smaller than a LUT


class SlideCache:
    """Reads patches of `slides`, keeping the `max_open` most recently used slides open in each process.

    Only the most recent slide keeps decoded tiles, so memory use is one tile cache plus one LUT per open slide.
    """

    def __init__(self, slides: Sequence[SlideEntry], max_open: int, bit_depth: int | None = None) -> None:
        self._bit_depth = bit_depth or get_default_bit_depth()
        self.slides, self._max_open, self._closed_count = slides, max_open, 0
        self._open_slides: OrderedDict[int, tuple[Slide, PixelMap | None]] = OrderedDict()
        self._lock, self._pid = Lock(), os.getpid()
        weakref.finalize(self, _close_oldest, self._open_slides, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.slides, self._max_open, self._bit_depth)

    def read(self, slide_index: int, patch_index: int) -> Bytes:
        """Read one patch (size, size, 3), with the slide's map applied."""
        if self._pid != os.getpid():  # forked, perhaps while another thread was reading
            self._lock, self._pid = Lock(), os.getpid()
            self._open_slides.clear()
        with self._lock:
            slide, mapping = self._get_open_slide(slide_index)
            return self.slides[slide_index].layout.read(slide, [patch_index], mapping)[0]

    def _get_open_slide(self, slide_index: int) -> tuple[Slide, PixelMap | None]:
        previous_index = next(reversed(self._open_slides), slide_index)
        if previous_index != slide_index:
            self._open_slides[previous_index][0].clear_cache()
        if slide_index not in self._open_slides:
            self._evict_if_full()
            path, signature, _, make_map = self.slides[slide_index]
            if get_file_signature(str(path)) != signature:
                raise InputError(
                    f"{path} was modified or removed after it was measured; create the dataset again"
                )
            mapping = make_map() if make_map else None
            with default_bit_depth(self._bit_depth):
                self._open_slides[slide_index] = open_slide(path), mapping
        self._open_slides.move_to_end(slide_index)
        return self._open_slides[slide_index]

    def _evict_if_full(self) -> None:
        if len(self._open_slides) == self._max_open:
            _close_oldest(self._open_slides, self._max_open - 1)
            self._closed_count += 1
            if self._closed_count % _CLOSED_PER_COLLECTION == 0:
                gc.collect()


def _close_oldest(slides: OrderedDict[int, tuple[Slide, PixelMap | None]], keep_count: int) -> None:
    while len(slides) > keep_count:
        _, (slide, _) = slides.popitem(last=False)
        slide.close()
