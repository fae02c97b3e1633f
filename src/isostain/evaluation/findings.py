"""Findings: the failures, fallbacks and outliers of an evaluation."""

from collections.abc import Mapping
from typing import NamedTuple

from isostain.errors import InputError, IsostainError, NoTissueError

FINDING_KINDS = ("Failed", "Fell back", "Not scored", "Stands out")
FAILED, FALLBACK, NOT_SCORED, OUTLIER = range(len(FINDING_KINDS))


class Finding(NamedTuple):
    """A reason to inspect a case. Findings sort with the most severe first."""

    kind: int  #: an index of `FINDING_KINDS`
    rank: float  #: orders findings of the same kind; lower is more severe
    case_index: int
    method: str  #: empty if it applies to every method
    reason: str


def list_failures(
    excluded: Mapping[int, IsostainError], fallbacks: Mapping[tuple[int, str], str]
) -> list[Finding]:
    """List the cases that failed, fell back or could not be scored. Blank images are not reported."""
    fallback_indices = {index for index, _ in fallbacks}
    return sorted(
        [Finding(FALLBACK, 0, index, method, reason) for (index, method), reason in fallbacks.items()]
        + [
            Finding(FAILED if isinstance(error, InputError) else NOT_SCORED, 0, index, "", str(error))
            for index, error in excluded.items()
            if not isinstance(error, NoTissueError) and index not in fallback_indices
        ]
    )
