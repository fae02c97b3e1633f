"""Find an image's sidecar file, such as its regions, in a directory that serves a whole cohort."""

from collections.abc import Callable, Sequence
from pathlib import Path

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.files.discovery import split_suffix

SidecarFinder = Callable[[PathLike, PathLike], Path]
"""A function from (a sidecar file or directory, an image path) to that image's sidecar file."""


def find_sidecar(location: PathLike, source: PathLike, suffixes: Sequence[str], description: str) -> Path:
    """Return `location` if it is a file; if it is a directory, the file in it named after the image `source`.

    For `lab/case.svs` that is `case.svs` or `case` plus one of `endings`, in a subdirectory `lab` or else in
    `location` itself. `what` names the file's content in error messages.
    """
    location, source = Path(location), Path(source)
    if not location.is_dir():
        return location
    parts = source.parent.relative_to(source.anchor).parts
    directories = (location.joinpath(*parts[start:]) for start in range(len(parts) + 1))
    stems = dict.fromkeys([source.name, source.stem, split_suffix(source.name)[0]])
    for directory in filter(Path.is_dir, directories):
        for stem in stems:
            matches = [path for suffix in suffixes if (path := directory / (stem + suffix)).is_file()]
            if len(matches) > 1:
                raise InputError(f"both {matches[0]} and {matches[1]} could be its {description}: remove one")
            if matches:
                return matches[0]
    raise InputError(f"it has no {description}: there is no {source.stem}{suffixes[0]} in {location}")


def reserve_sidecar(owners: dict[Path, str], path: Path, source: str, description: str) -> None:
    """Record in `owners` that `path` belongs to `source`. Raise `InputError` if it belongs to another input."""
    if owners.setdefault(path, source) != source:
        raise InputError(
            f"{path} could be the {description} of {owners[path]} or of {source}: put the files in subdirectories "
            f"named like those of the inputs, or name them with the inputs' suffixes, as in case.svs{path.suffix}"
        )
