"""Distinguish slides from images, open either as a `Slide`, and list the files of an input."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.codecs.bit_depth import check_bit_depth
from isostain.io.codecs.decoding import (
    MAX_IMAGE_PIXELS,
    TIFF_SIGNATURES,
    TIFF_SUFFIXES,
    translate_read_errors,
)
from isostain.io.codecs.images import IMAGE_SUFFIXES, read_stored_image
from isostain.io.codecs.pixel_size import read_metadata_mpp, resolve_mpp
from isostain.io.files.discovery import SLIDE_SUFFIXES, find_inputs, get_suffix
from isostain.io.files.manifest_rows import MISSING_SIGNATURE, FileSignature, get_file_signature
from isostain.io.slides.base import Level, Slide, composite_on_white
from isostain.io.slides.tiff_reader import TiffSlide

_MAX_TILED_IMAGE_PIXELS = 2048 * 2048
_MAX_UNTILED_IMAGE_PIXELS = 8192 * 8192


def is_slide(path: PathLike) -> bool:
    """Return whether to stream `path` with `open_slide`, rather than load it with `read_image`.

    The suffix decides, except for TIFF, where the header does. A corrupt TIFF counts as an image.
    """
    suffix = get_suffix(os.fspath(path))
    if suffix not in TIFF_SUFFIXES:
        return suffix in SLIDE_SUFFIXES
    try:
        with translate_read_errors(Path(path)), tifffile.TiffFile(path) as tiff:
            pages = [page.aspage() for page in tiff.pages[:4]]  # a label or an overview may come first
            page = max(pages, key=lambda page: page.imagewidth * page.imagelength)
            pixel_count = page.imagewidth * page.imagelength
            has_levels = any(level.is_tiled and level.imagewidth < page.imagewidth for level in pages)
            if page.is_tiled and (page.subifds or has_levels):
                return True
            if (
                page.dtype != np.uint8
            ):  # slides are read as 8-bit, so prefer an image, which keeps the precision
                return pixel_count > MAX_IMAGE_PIXELS
            return pixel_count > (_MAX_TILED_IMAGE_PIXELS if page.is_tiled else _MAX_UNTILED_IMAGE_PIXELS)
    except InputError:
        return False


def open_slide(path: PathLike, *, bit_depth: int | None = None) -> Slide:
    """Open a brightfield slide, in its stored frame: as in OpenSlide, no orientation tag is applied.

    Parameters
    ----------
    path : path
        A slide, any file or the directory of a DICOM series, or an ordinary image, which has one level.
    bit_depth : int, optional
        The significant bits of 16-bit samples, from 8 to 16. It overrides the file's metadata.

    Returns
    -------
    Slide
        The open slide. Close it, or use it as a context manager.

    Raises
    ------
    InputError
        If the file is missing, damaged, fluorescence, of ambiguous bit depth, or in an unsupported format.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> write_image("case.tif", phantom().image, mpp=0.5)
    >>> with open_slide("case.tif") as slide:
    ...     slide.mpp, slide.read(0, 100, 100, 64, 32).shape
    (0.5, (32, 64, 3))
    """
    path, bit_depth = Path(path), check_bit_depth(bit_depth)
    with translate_read_errors(path):
        if path.is_dir():
            series = [file for file, _ in find_inputs([path]) if get_suffix(file.name) == ".dcm"]
            if len(series) != 1:
                raise InputError(
                    f"{path} is a directory with {len(series)} DICOM series; pass one slide file"
                )
            path = series[0]
        with path.open("rb") as file:
            header = file.read(132)
        is_dicom, is_tiff = header[128:] == b"DICM", header[:4] in TIFF_SIGNATURES
        if not (is_dicom or is_tiff) and get_suffix(path.name) in IMAGE_SUFFIXES:
            return _ImageSlide(path, bit_depth)

        # Imported lazily, since most runs need neither OpenSlide nor pydicom.
        from isostain.io.slides.openslide_reader import OpenSlideReader, is_scanner_tiff

        if is_dicom:
            from isostain.io.slides.dicom_reader import DicomSlide

            return DicomSlide(path)
        if is_tiff and not is_scanner_tiff(path):
            return TiffSlide(path, bit_depth)
        return OpenSlideReader(path)


@contextmanager
def resolve_slide(source: PathLike | Slide, mpp: float | None, force_mpp: bool) -> Iterator[Slide]:
    """Yield `source` as a `Slide` with its resolved `mpp`. A slide that was already open is not closed."""
    with nullcontext(source) if isinstance(source, Slide) else open_slide(source) as slide:
        yield slide.with_mpp(mpp, force_mpp)


def get_input_signature(path: str) -> FileSignature:
    """Return the total size and latest modification time of an input's files: a slide may consist of several."""
    if get_suffix(path) not in (".dcm", ".mrxs", ".vms", ".vmu"):
        return get_file_signature(path)
    signatures = [get_file_signature(str(file)) for file in set(iter_input_files([path])) if file.is_file()]
    if not signatures:
        return MISSING_SIGNATURE
    return FileSignature(sum(size for size, _ in signatures), max(modified for _, modified in signatures))


def get_source_paths(*sources: object) -> tuple[Path, ...]:
    """Return the absolute paths of the file-backed `sources`: paths, open slides and opened PIL images."""
    paths = (
        source.path if isinstance(source, Slide) else getattr(source, "filename", source)
        for source in sources
    )
    return tuple(Path(path).absolute() for path in paths if isinstance(path, str | os.PathLike) and path)


def iter_input_files(inputs: Iterable[object]) -> Iterator[Path]:
    """Yield every file that belongs to `inputs`, for `check_outputs`. In-memory inputs are skipped.

    A DICOM series, an MRXS slide and a VMS or VMU slide each consist of several files.
    """
    for source in inputs:
        for path in get_source_paths(source):
            yield path
            with suppress(OSError):  # reported when the input is read
                yield from _list_slide_files(path)


def _list_slide_files(path: Path) -> list[Path]:
    suffix = get_suffix(path.name)
    if suffix == ".mrxs":
        return list(path.with_suffix("").iterdir())
    if suffix in (".vms", ".vmu"):  # an INI file whose values name the other files
        lines = path.read_text(errors="surrogateescape").splitlines()
        return [
            path.parent / line.partition("=")[2].strip() for line in lines if "=" in line and "\0" not in line
        ]
    if not path.is_file():
        return []
    with path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            return []
    from isostain.io.slides.dicom_reader import list_series_files

    return list_series_files(path)


def confirm_mpp(path: PathLike, mpp: float | None, *, force: bool) -> None:
    """Raise `InputError` if `mpp` contradicts the metadata of `path`, unless `force`."""
    if mpp is None or force:
        return
    metadata_mpp = read_metadata_mpp(path)
    if is_slide(path):
        with suppress(InputError), open_slide(path) as slide:  # corruption is reported when the file is read
            metadata_mpp = slide.mpp
    resolve_mpp(path, metadata_mpp, mpp, force)


class _ImageSlide(Slide):
    def __init__(self, path: Path, bit_depth: int | None) -> None:
        pixels, self.orientation = read_stored_image(path, bit_depth=bit_depth)
        self._pixels = composite_on_white(pixels)
        super().__init__(path, [Level(self._pixels.shape[1], self._pixels.shape[0], 1.0)], None)

    def _read_inside(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        return self._pixels[y : y + height, x : x + width].copy()

    def close(self) -> None:
        pass
