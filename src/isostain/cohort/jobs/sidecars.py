"""Match the inputs of a job with their sidecar files of regions or coordinates."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.files.regions import find_regions_file, read_regions
from isostain.io.files.sidecars import SidecarFinder, reserve_sidecar


def check_regions(regions: PathLike | None) -> Path | None:
    """Validate a regions file up front, and return an absolute path, since workers may run in another directory."""
    if regions is not None and not Path(regions).is_dir():
        read_regions(regions)
    return None if regions is None else Path(regions).absolute()


def list_regions_files(regions: PathLike | None, sources: Sequence[str]) -> list[Path]:
    """The regions file of each source that has one, for `Job.side_inputs`."""
    if regions is None:
        return []
    paths = []
    for source in sources:
        with suppress(InputError):  # the input fails later, with its own message
            paths.append(find_regions_file(regions, source))
    return paths


def hash_regions_files(regions: PathLike | None, sources: Sequence[str]) -> list[str]:
    """Hash the regions file of each source, for `Job.side_stamps`."""
    if regions is None:
        return [""] * len(sources)
    hash_file = cache(lambda path: hashlib.sha256(path.read_bytes()).hexdigest()[:16])
    return hash_sidecars(Path(regions), sources, find_regions_file, hash_file, "regions")


def hash_sidecars(
    location: Path,
    sources: Sequence[str],
    find_file: SidecarFinder,
    hash_file: Callable[[Path], str],
    description: str,
) -> list[str]:
    """Hash each source's sidecar file. A file in a directory that matches two sources is ambiguous, and raises."""
    if len(sources) > 1 and not location.is_dir():
        raise InputError(
            f"{location} has the {description} of one slide or image; for {len(sources):,} inputs, "
            "give a directory of files that are named after them"
        )
    digests: list[str] = []
    source_by_path: dict[Path, str] = {}
    for source in sources:
        try:
            path = find_file(location, source)
            digests.append(hash_file(path))
        except InputError, OSError:  # the input fails later, with its own message
            digests.append("none")
            continue
        if path != location:
            reserve_sidecar(source_by_path, path, source, description)
    return digests
