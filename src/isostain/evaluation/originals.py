"""Refuse isostain's normalized outputs as the originals of an evaluation, which would understate every change."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

from isostain._shared.threads import imap_in_threads
from isostain.errors import InputError
from isostain.evaluation.cases import Case
from isostain.io import is_normalized
from isostain.io.files.manifest_rows import MANIFEST_SUFFIX, Row, decode_row, get_file_signature

_PATCH_NAME = re.compile(r"(.*)_x\d+_y\d+\.\w+")


@dataclass
class _NormalizedOutputs:
    """What one manifest lists. The last two fields identify outputs that were moved into subdirectories since."""

    manifest: Path
    paths: set[Path] = field(default_factory=set)
    file_signatures: set[tuple[str, int, int]] = field(default_factory=set)
    slide_stems: set[str] = field(default_factory=set)

    def __contains__(self, path: Path) -> bool:
        if path in self.paths or path.parent in self.paths:
            return True
        if (match := _PATCH_NAME.fullmatch(path.name)) and match[1] in self.slide_stems:
            # Raw patches of the same slide may be in a subdirectory, with a manifest of their own.
            manifests = (directory / self.manifest.name for directory in path.parents)
            return next(filter(os.path.isfile, manifests), None) == self.manifest
        return (path.name, *get_file_signature(str(path))) in self.file_signatures


def check_originals(cases: Sequence[Case], workers: int | None = None) -> None:
    """Raise `InputError` if a case is normalized according to its marker or a parent directory's manifest."""

    @cache
    def find_outputs(directory: Path) -> tuple[_NormalizedOutputs, ...]:
        inherited = find_outputs(directory.parent) if directory.parent != directory else ()
        manifests = (directory / f"{job}{MANIFEST_SUFFIX}" for job in ("normalize", "patches"))
        return *map(_read_outputs, filter(os.path.isfile, manifests)), *inherited

    def find_reason(case: Case) -> str | None:
        if is_normalized(case.path):
            return "its metadata"
        path = Path(os.path.realpath(case.path))
        return next((str(outputs.manifest) for outputs in find_outputs(path.parent) if path in outputs), None)

    reasons = zip(cases, imap_in_threads(find_reason, cases, workers), strict=True)
    if normalized := [(case, reason) for case, reason in reasons if reason]:
        case, reason = normalized[0]
        raise InputError(
            f"{len(normalized):,} of {len(cases):,} images are already normalized by isostain, such as "
            f"{case.name} (according to {reason}), so they cannot be the originals; evaluate the raw images, "
            "or extract raw tiles with `isostain patches --no-normalize`"
        )


def _read_outputs(manifest: Path) -> _NormalizedOutputs:
    outputs, rows = _NormalizedOutputs(manifest), dict[str, Row]()
    with suppress(OSError), manifest.open("rb") as file:
        try:
            if json.loads(file.readline())["settings"]["method"] == "none":
                return outputs
        except ValueError, LookupError, TypeError, RecursionError:  # ignore a manifest with a bad header
            return outputs
        for line in file:
            with suppress(ValueError, RecursionError):
                row = decode_row(line, manifest.parent)
                rows[row.name] = row
    for row in rows.values():
        for suffix, size, mtime in row.files if row.status == "done" else ():
            if size < 0:  # reserved, but not written
                continue
            outputs.paths.add(manifest.parent / (row.base + suffix))
            if suffix.endswith("/"):
                outputs.slide_stems.add(PurePosixPath(row.base).name)
            else:
                outputs.file_signatures.add((PurePosixPath(row.base + suffix).name, size, mtime))
    return outputs
