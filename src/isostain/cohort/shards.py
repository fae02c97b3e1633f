"""Partition the inputs among the tasks of a cluster job array."""

import re
from itertools import chain

from isostain.cohort.manifest import Manifest
from isostain.errors import InputError
from isostain.io.files.manifest_rows import Row

Shard = str | tuple[int, int] | None
"""A 1-based shard index and the shard count: "3/40" or (3, 40)."""


def parse_shard(shard: Shard) -> tuple[int, int]:
    if shard is None:
        return 1, 1
    text = shard if isinstance(shard, str) else "/".join(map(str, shard))
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"shard must be INDEX/COUNT with INDEX from 1 to COUNT, such as 3/40; got {text!r}")
    return int(match[1]), int(match[2])


def select_shard(rows: list[Row], manifest: Manifest, index: int, count: int) -> list[Row]:
    """Return the rows of shard `index` of `count`, assigned round-robin with each group as one unit.

    The order is that of the manifest, so that files added while a job array is queued do not move other inputs
    to a different shard.
    """
    if count == 1:
        return rows
    units = {row.name: (row.name,) if row.group is None else row.group for row in rows}
    ordered_units = dict.fromkeys(units[name] for name in chain(manifest.rows, units) if name in units)
    selected_units = set(list(ordered_units)[index - 1 :: count])
    return [row for row in rows if units[row.name] in selected_units]
