"""Assign output names that are unique even on case-insensitive or Unicode-normalizing file systems."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count

from isostain.io.files.discovery import split_suffix
from isostain.io.files.manifest_rows import Row


def assign_bases(new_rows: list[Row], named_rows: Iterable[Row]) -> None:
    """Set `base` on each of `new_rows`, so that no outputs collide with each other or with `named_rows`.

    Inputs that would share a name keep their own suffix: a.svs.ome.tif and a.ndpi.ome.tif. Names that
    differ only in case are numbered.
    """
    if not new_rows:
        return
    used_keys: set[str] = set()
    requested_key_counts = Counter(
        key for row in new_rows for key in _list_output_keys(row, split_suffix(row.name)[0])
    )
    named_rows = list(named_rows)
    if any(suffix.endswith("/") for row in new_rows for suffix, _, _ in row.files):
        # A directory output must not collide with a directory that mirrors the input tree.
        names = (_normalize_path(row.name) for row in chain(new_rows, named_rows))
        used_keys = {name[: slash.end()] for name in names for slash in re.finditer("/", name)}
    for row in named_rows:
        used_keys.update(_list_output_keys(row, row.base))
        requested_key_counts.update(_list_output_keys(row, split_suffix(row.name)[0]))
    colliding_rows = []
    for row in new_rows:
        row.base = split_suffix(row.name)[0]
        if any(requested_key_counts[key] > 1 or key in used_keys for key in _list_output_keys(row, row.base)):
            colliding_rows.append(row)
    for row in colliding_rows:
        for base in _iter_candidate_bases(row):
            keys = _list_output_keys(row, base)
            if used_keys.isdisjoint(keys) and (
                base == row.base or not any(key in requested_key_counts for key in keys)
            ):
                row.base = base
                used_keys.update(keys)
                break


def _iter_candidate_bases(row: Row) -> Iterator[str]:
    stem, suffix = split_suffix(row.name)
    base = stem if suffix == row.files[0][0] else row.name
    yield base
    yield from (f"{base}-{number}" for number in count(2))


def _list_output_keys(row: Row, base: str) -> list[str]:
    return [_normalize_path(base + suffix) for suffix, _, _ in row.files]


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
