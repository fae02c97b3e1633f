"""Stream a slide's patches into an HDF5 file, WebDataset shards or a directory of images."""

import json
import re
import tarfile
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, count
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from isostain._shared.threads import imap_in_threads
from isostain._shared.type_aliases import Progress
from isostain.color.pixels import Bytes
from isostain.io import Slide, atomic_output, write_image
from isostain.io.codecs.images import encode_image
from isostain.maps.stain_map import PixelMap
from isostain.patches.hdf5 import write_hdf5
from isostain.patches.layout import PatchLayout
from isostain.patches.stores.base import PatchStatus

FIRST_SHARD = "-000000.tar"
SUFFIX_BY_FORMAT = {"h5": ".h5", "tar": FIRST_SHARD, "tar-jpg": FIRST_SHARD, "png": "/", "jpg": "/"}
"""The suffix that each format appends to the slide's name; a slash denotes a directory."""
SHARD_BYTES = 256 * 2**20  # WebDataset shuffles shards, and advises from 100 MB to 1 GB
_TASK_PIXELS = (
    8 * 224**2
)  # amortizes the dispatch of a task, while the tiles of all threads fit in the slide's cache


def encode_key(name: str) -> str:
    """Percent-encode the dots of `name`, since a WebDataset key ends at its first dot.

    A percent sign is encoded only where it would read as an escape: that is injective, and changes few names.
    """
    return re.sub(r"%(?=2E|25)", "%25", name).replace(".", "%2E")


@dataclass(frozen=True)
class PatchWriter:
    """Reads the patches of one slide on threads, and writes them. `name` is the slide's relative path stem."""

    slide: Slide
    layout: PatchLayout
    mapping: PixelMap | None
    name: str
    workers: int | None = None
    progress: Progress | None = None
    status: PatchStatus = PatchStatus.UNNORMALIZED

    def write_hdf5_file(self, path: Path, file_attributes: Mapping[str, str]) -> None:
        """Rows are in the order of `layout.coords`."""
        with (
            write_hdf5(
                path, self.slide, self.layout, PurePosixPath(self.name).name, file_attributes, self.status
            ) as write_patch,
            closing(
                self._map_patches(lambda *patch: patch, self.layout.compute_read_order(self.slide))
            ) as patches,
        ):
            for index, pixels in patches:
                write_patch(index, pixels)

    def write_directory(self, directory: Path, suffix: str) -> None:
        def write_image_file(index: int, pixels: Bytes) -> None:
            path = directory / f"{directory.name}_{self._format_coords(index)}{suffix}"
            write_image(path, pixels, normalized=self.status is PatchStatus.NORMALIZED)

        directory.mkdir(parents=True, exist_ok=True)
        for _ in self._map_patches(write_image_file, self._compute_unique_order()):
            pass

    def write_shards(self, base: Path, suffix: str) -> None:
        """A sample is an image and a JSON file. An empty layout writes no shard."""

        def encode_sample(index: int, pixels: Bytes) -> dict[str, bytes | bytearray | memoryview]:
            key = f"{encode_key(self.name)}_{self._format_coords(index)}"
            metadata = {
                "slide": self.name,
                "coords": self.layout.coords[index].tolist(),
                "mpp": self.layout.mpp,
                "status": self.status.name.lower(),
            }
            image = encode_image(Path(key + suffix), pixels, normalized=self.status is PatchStatus.NORMALIZED)
            return {key + suffix: image, f"{key}.json": json.dumps(metadata).encode()}

        shard_indices = count()
        with closing(self._map_patches(encode_sample, self._compute_unique_order())) as samples:
            for first_sample in samples:
                with (
                    atomic_output(f"{base}-{next(shard_indices):06}.tar") as partial_path,
                    partial_path.open("r+b") as file,
                    tarfile.open(fileobj=file, mode="w") as shard,
                ):
                    for sample in chain([first_sample], samples):
                        for name, data in sample.items():
                            member = tarfile.TarInfo(name)
                            member.size = len(data)
                            shard.addfile(member, BytesIO(data))
                        if shard.offset >= SHARD_BYTES:
                            break

    def _format_coords(self, index: int) -> str:
        return "x{}_y{}".format(*self.layout.coords[index])

    def _compute_unique_order(self) -> NDArray[np.intp]:
        """The read order without duplicate coordinates, which would give duplicate file names."""
        order = self.layout.compute_read_order(self.slide)
        return order[np.diff(self.layout.coords[order], axis=0, prepend=-1).any(axis=1)]

    def _map_patches[T](self, function: Callable[[int, Bytes], T], order: NDArray[np.intp]) -> Generator[T]:
        """Yield `function(index, pixels)` for each index in `order`, computed on a thread pool."""

        def process_batch(start: int) -> list[T]:
            indices = order[start : start + batch_size].tolist()
            return list(
                map(function, indices, self.layout.read(self.slide, indices, self.mapping), strict=True)
            )

        batch_size, done_count = max(_TASK_PIXELS // max(self.layout.level_size, self.layout.size) ** 2, 1), 0
        with closing(
            imap_in_threads(process_batch, range(0, len(order), batch_size), self.workers)
        ) as results:  # type: ignore[type-var]
            for batch in results:
                yield from batch
                done_count += len(batch)
                if self.progress:
                    self.progress(done_count, len(order))
