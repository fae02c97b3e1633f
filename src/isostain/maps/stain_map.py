"""Color mappings measured from one source, to apply to any number of tiles, and their status."""

import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

import msgspec
import numpy as np

from isostain._shared.threads import map_in_threads
from isostain._shared.type_aliases import PathLike
from isostain.color.lut import DEFAULT_LUT_SIZE, ColorFunction, Lut, apply_lut, build_lut, find_used_nodes
from isostain.color.pixels import ImageLike, Pixels, map_images
from isostain.errors import FallbackWarning, InputError, NoTissueError, UnmeasurableError
from isostain.io.files.atomic import atomic_output
from isostain.io.files.documents import Document, check_save_path
from isostain.io.files.identity import compute_source_id
from isostain.io.slides.opening import iter_input_files

MAP_SUFFIX = ".map.json"  #: of the maps that commands write beside their results
_CUBE_HEADER = "LUT_3D_SIZE "
_PIXELS_PER_TASK = 2**17  # enough to amortize the cost of scheduling a task


class StatusKind(StrEnum):
    """The outcome of measuring a source. Stain maps store these values."""

    MEASURED = "measured"
    BLANK = "blank"  #: background only, which needs no normalization and no warning
    FALLBACK = "fallback"  #: tissue that could not be measured


class Status(str):
    """The text "measured", or the reason why images are returned unchanged.

    Parameters
    ----------
    reason : str
        The human-readable text, which may change between releases.
    kind : StatusKind
        The machine-readable outcome. It equals "measured", "blank" or "fallback".
    """

    kind: StatusKind

    def __new__(cls, reason: str, kind: StatusKind = StatusKind.FALLBACK) -> Self:
        status = super().__new__(cls, reason)
        status.kind = StatusKind(kind)
        return status

    @classmethod
    def from_error(cls, error: UnmeasurableError) -> Self:
        """Return the status of a source whose measurement raised `error`."""
        return cls(str(error), StatusKind.BLANK if isinstance(error, NoTissueError) else StatusKind.FALLBACK)

    @property
    def measured(self) -> bool:
        """Whether `kind` is "measured"."""
        return self.kind == StatusKind.MEASURED

    @property
    def blank(self) -> bool:
        """Whether `kind` is "blank"."""
        return self.kind == StatusKind.BLANK

    def warn_if_fallback(self, name: str = "the image", stacklevel: int = 3) -> None:
        """Emit a `FallbackWarning` if there was tissue that could not be measured."""
        if self.kind == StatusKind.FALLBACK:
            warnings.warn(f"{name} was left unchanged: {self}", FallbackWarning, stacklevel=stacklevel)


MEASURED = Status("measured", StatusKind.MEASURED)
BLANK = Status.from_error(NoTissueError())


class PixelMap(ABC):
    """What `Normalizer.mapping` returns: call it on an image. It is picklable and thread-safe."""

    status: Status = MEASURED
    source_id: str | None = None  #: a digest of the content of its source, if that was one file
    source_files: tuple[Path, ...] = ()  #: absolute paths of the files that were measured; not stored
    margin: int = 0  #: pixels of context that a tile needs on each side
    alignment: int = 1  #: a tile's origin must be a multiple of this

    def __call__(self, image: ImageLike, *, channel_axis: int = -1, workers: int | None = None) -> Pixels:
        """Map an image or a batch. Emits a `FallbackWarning` if the source's tissue could not be measured.

        Parameters
        ----------
        image : array or PIL image
            (height, width, 3 or 4), with leading axes for a batch; uint8, uint16, or float from 0 to 1.
        channel_axis : int
            The axis of the color channels.
        workers : int, optional
            The number of threads. By default, the number of cores that this process may use.

        Returns
        -------
        ndarray
            A new array, of the image's shape and dtype.

        Raises
        ------
        InputError
            If the array is not an RGB image.
        """
        self.status.warn_if_fallback()
        return map_images(lambda pixels: self.apply(pixels, workers), image, channel_axis)

    @abstractmethod
    def apply(self, pixels: Pixels, workers: int | None = None) -> Pixels:
        """Map validated `pixels` (..., height, width, 3 or 4), without emitting a warning."""

    def apply_into(self, pixels: Pixels, out: Pixels, workers: int | None = None) -> None:
        """Like `apply`, but write to `out`, a C-contiguous array of the same shape and dtype."""
        out[...] = self.apply(pixels, workers)

    def as_stain_map(self) -> StainMap:
        """Return this map as a `StainMap`, or raise `InputError` if it is not a single look-up table."""
        raise InputError("dcgmm-spatial depends on each pixel's neighborhood, so it has no table: use dcgmm")

    def check_source(self, path: PathLike) -> None:
        """Check that this map was measured from `path`, or from a copy of it.

        A map with no `source_id`, such as one from an array or from several files, always passes.

        Parameters
        ----------
        path : path
            An image or a slide.

        Raises
        ------
        InputError
            If the map was measured from another file, or `path` cannot be read.
        """
        if self.source_id is not None and self.source_id != compute_source_id(path):
            raise InputError(
                f"the stain map was measured from another file than {path}: "
                "pass this file's own map, or measure it again"
            )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a JSON file that `StainMap.load` reads.

        Parameters
        ----------
        path : path
            An existing stain map there is replaced.
        overwrite : bool
            Also replace a file of another format. The map's source is never replaced.

        Raises
        ------
        OutputError
            If the file cannot be written, or must not be replaced.
        """
        table = self.as_stain_map().table
        stored = _StoredMap(
            status=str(self.status),
            kind=self.status.kind,
            source_id=self.source_id,
            nodes=len(table),
            table=zlib.compress(table.astype("<f4").tobytes(), 1),
        )
        stored.write(path, overwrite=overwrite, inputs=self._iter_protected_files(path))

    def save_cube(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a `.cube` look-up table, for FFmpeg, OpenColorIO and image editors.

        Parameters
        ----------
        path : path
            An existing table from `save_cube` there is replaced.
        overwrite : bool
            Also replace any other file. The map's source is never replaced.

        Raises
        ------
        OutputError
            If the file cannot be written, or must not be replaced.
        """
        table = self.as_stain_map().table
        check_save_path(path, _has_cube_header, overwrite=overwrite, inputs=self._iter_protected_files(path))
        red_fastest = table.clip(0, 1).transpose(2, 1, 0, 3).reshape(-1, 3)
        with atomic_output(path) as temporary_path:
            np.savetxt(temporary_path, red_fastest, "%.6f", header=f"{_CUBE_HEADER}{len(table)}", comments="")

    def _iter_protected_files(self, output: PathLike) -> Iterator[PathLike]:
        yield from iter_input_files(self.source_files)
        # A loaded map has no paths, and a source may have been renamed.
        with suppress(InputError):
            if Path(output).is_file() and self.source_id == compute_source_id(output):
                yield output


def _has_cube_header(path: PathLike) -> bool:
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(len(_CUBE_HEADER)) == _CUBE_HEADER.encode()
    return False


class StainMap(PixelMap):
    """A color mapping as a 3D look-up table, so that tiles have no seams and all pyramid levels agree.

    `Normalizer.mapping` and `StainMap.load` make one. It is thread-safe, and can be pickled.

    Attributes
    ----------
    status : Status
        "measured", or the reason why it is the identity.
    source_id : str or None
        A digest of the file that was measured, for `check_source`. None unless the source was one file.
    table : (n, n, n, 3) ndarray
        The output RGB, from 0 to 1, at evenly spaced values of red, green and blue.

    Examples
    --------
    >>> from isostain import Normalizer
    >>> from isostain.phantom import phantom
    >>> Normalizer().mapping(phantom().image).table.shape
    (37, 37, 37, 3)
    """

    def __init__(self, lut: Lut | None = None, status: str = MEASURED) -> None:
        self._lut = lut  # None is the identity
        self.status = status if isinstance(status, Status) else Status(status)

    def __repr__(self) -> str:
        return f"StainMap({self.status!r})"

    @classmethod
    def from_function(
        cls, function: ColorFunction, only_for: Pixels | None = None, nodes: int = DEFAULT_LUT_SIZE
    ) -> Self:
        """Tabulate a smooth `function` of RGB (3, n) from 0 to 1: with `only_for`, only at the nodes it needs."""
        return cls(build_lut(function, find_used_nodes(only_for, nodes), nodes))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` or `--save-maps` wrote, in this release or an earlier one.

        Parameters
        ----------
        path : path

        Raises
        ------
        InputError
            If the file is missing, damaged, of another kind, or from a newer release.

        Examples
        --------
        >>> from isostain import Normalizer
        >>> from isostain.phantom import phantom
        >>> Normalizer().mapping(phantom().image).save("case.map.json")
        >>> StainMap.load("case.map.json")
        StainMap('measured')
        """
        stored = _StoredMap.read(path)
        if stored.kind is None:
            raise InputError(f"{path} is damaged: it lacks the field `kind`")
        lut = np.zeros((stored.nodes, stored.nodes, stored.nodes, 4), np.float32)
        try:
            values = zlib.decompressobj().decompress(stored.table, lut.nbytes)
            lut[..., :3] = np.frombuffer(values, "<f4").reshape(*lut.shape[:3], 3)
            np.asarray_chkfinite(lut)
        except (zlib.error, ValueError) as error:
            raise InputError(f"{path} is damaged: its table cannot be read ({error})") from error
        status = Status(stored.status, stored.kind)
        mapping = cls(lut if status.measured else None, status)
        mapping.source_id = stored.source_id
        return mapping

    @property
    def table(self) -> Lut:
        """Output RGB (n, n, n, 3) at evenly spaced values of [red, green, blue]; clip to 0–1 after interpolating."""
        if self._lut is None:
            return self.from_function(lambda colors: colors).table
        return self._lut[..., :3]

    def as_stain_map(self) -> Self:
        return self

    def apply(self, pixels: Pixels, workers: int | None = None) -> Pixels:
        out = np.empty(pixels.shape, pixels.dtype)
        self.apply_into(pixels, out, workers)
        return out

    def apply_into(self, pixels: Pixels, out: Pixels, workers: int | None = None) -> None:
        if (lut := self._lut) is None:
            out[...] = pixels
            return
        rows, results = (array.reshape(-1, *pixels.shape[-2:]) for array in (pixels, out))
        height = max(1, _PIXELS_PER_TASK // pixels.shape[-2])
        bands = [slice(top, top + height) for top in range(0, len(rows), height)]
        map_in_threads(lambda band: apply_lut(lut, rows[band], results[band]), bands, workers)


class _StoredMap(Document, frozen=True, kw_only=True):
    KIND, VERSION = "stain map", 2

    status: str
    kind: StatusKind | None = None  # absent in version 1
    source_id: str | None = None
    nodes: Annotated[int, msgspec.Meta(ge=2, le=129)]
    table: bytes  # zlib of little-endian float32, [red, green, blue, channel]

    def migrate_from(self, version: int) -> Self:
        if version > 1:
            return self
        return msgspec.structs.replace(self, kind=_VERSION_1_KINDS.get(self.status, StatusKind.FALLBACK))


# The exact text in version 1 files. Do not update it when the messages change.
_VERSION_1_KINDS = {
    "measured": StatusKind.MEASURED,
    "it has too little tissue: it is blank": StatusKind.BLANK,
}
