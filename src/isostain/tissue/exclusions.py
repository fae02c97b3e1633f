"""Which artifacts of a `TissueMask` are excluded from nuclei and patches."""

from collections.abc import Mapping
from typing import NamedTuple

from isostain.tissue.classes import BLUR, FOLD, PEN


class Artifact(NamedTuple):
    name: str  #: in column names
    description: str  #: in messages; a singular noun
    pixel_class: int
    option: str  #: the field of `Exclusions` that keeps it

    @property
    def flag(self) -> str:
        return f"--{self.option.replace('_', '-')}"


ARTIFACTS = (
    Artifact("pen", "pen", PEN, "keep_pen"),
    Artifact("fold", "folding", FOLD, "keep_folds"),
    Artifact("blur", "blur", BLUR, "keep_blur"),
)


class Exclusions(NamedTuple):
    """Every artifact is excluded unless it is kept. A kept artifact counts as tissue."""

    keep_pen: bool = False
    keep_folds: bool = False
    keep_blur: bool = False

    @property
    def excluded_classes(self) -> list[int]:
        return [artifact.pixel_class for artifact in ARTIFACTS if not getattr(self, artifact.option)]

    @property
    def settings(self) -> dict[str, bool]:
        """The fields as job settings."""
        return {name: bool(value) for name, value in self._asdict().items()}


def format_amount(amount: float) -> str:
    return f"{amount:.3g}" if amount < 100 else f"{amount:,.0f}"


def describe_exclusions(amounts: Mapping[str, float], unit: str) -> str:
    """Describe the nonzero `amounts`, by artifact name, and the option that keeps each. Empty if all are 0."""
    return "; ".join(
        f"{artifact.description} excludes {format_amount(amount)} {unit}, so pass {artifact.flag} "
        f"(in Python, {artifact.option}=True)"
        for artifact in ARTIFACTS
        if (amount := amounts[artifact.name])
    )
