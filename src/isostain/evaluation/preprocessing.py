"""The preprocessings that an evaluation compares: each normalizer, and its by-slide and held-out variants."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from isostain._shared.type_aliases import Progress
from isostain.color.pixels import Bytes
from isostain.errors import InputError
from isostain.evaluation.case_pixels import CasePixels, read_case_pixels
from isostain.evaluation.cases import Case, map_cases
from isostain.evaluation.scoring import Preprocessing
from isostain.maps.stain_map import PixelMap, Status
from isostain.normalization.normalizer import Normalizer
from isostain.normalization.pooled import MAX_POOLED_TILES, measure_slide_maps
from isostain.tissue.sampling import Sources
from isostain.tissue.sampling.layout import sample_stratified

HELD_OUT, BY_SLIDE = "{} (held out)", "{} (by slide)"


@dataclass(frozen=True)
class _Normalization:
    normalizer: Normalizer
    by_group: Mapping[str, Normalizer] = field(default_factory=dict)
    get_slide_map: Callable[[str], PixelMap | None] | None = None

    def get_normalizer(self, case: Case) -> Normalizer:
        return self.by_group.get(case.group, self.normalizer)

    def apply(self, case: Case, original: CasePixels) -> tuple[Bytes, Status]:
        normalizer = self.get_normalizer(case)
        mapping = self.get_slide_map(case.slide_in_group) if self.get_slide_map else None
        if mapping is None and not original.origins:
            pixels, (status,) = normalizer.transform(
                original.rgb, mpp=case.mpp, workers=1, return_status=True
            )
            return pixels, status
        mapping = mapping or normalizer.mapping(case.path, mpp=case.mpp, force_mpp=True, workers=1)
        return mapping.apply(original.rgb, 1), mapping.status


def make_preprocessings(
    cases: Sequence[Case],
    normalizers: Sequence[Normalizer] | Mapping[str, Normalizer],
    *,
    templates: Sources | None = None,
    by_slide: bool = False,
    held_out_steps: int | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Preprocessing]:
    """Return the preprocessings by column title. The options are those of `evaluate_normalizers`."""
    named = (
        dict(normalizers)
        if isinstance(normalizers, Mapping)
        else {normalizer.name: normalizer for normalizer in normalizers}
    )
    if len(named) != len(normalizers) or not named:
        raise InputError(
            f"expected one or more normalizers with different names, got {len(normalizers)} named {list(named)}; "
            "pass a dict to name them"
        )
    if isinstance(templates, Iterator):  # they are iterated once for each normalizer
        templates = list(templates)

    def fit_templates(normalizer: Normalizer) -> Normalizer:
        return normalizer if templates is None else copy.copy(normalizer).fit(templates)

    preprocessings: dict[str, Preprocessing] = {}
    for name, normalizer in named.items():
        preprocessings[name] = per_image = _Normalization(fit_templates(normalizer))
        if by_slide:
            preprocessings[BY_SLIDE.format(name)] = _pool_by_slide(per_image.normalizer, cases, workers)
    if held_out_steps is not None:
        for name, folds in _train_folds(cases, named, templates, held_out_steps, progress).items():
            by_group = {group: fit_templates(normalizer) for group, normalizer in folds.items()}
            preprocessings[HELD_OUT.format(name)] = _Normalization(named[name], by_group)
    return preprocessings


def _pool_by_slide(normalizer: Normalizer, cases: Sequence[Case], workers: int | None) -> _Normalization:
    members = defaultdict(list)
    for case in cases:
        members[case.slide_in_group].append(case)

    def read_tiles(slide: str) -> tuple[list[Bytes], float | None]:
        sampled = [
            members[slide][index] for index in sample_stratified(len(members[slide]), MAX_POOLED_TILES)
        ]
        # Unreadable files are skipped here, and reported when they are scored.
        tiles = map_cases(lambda case: read_case_pixels(case.path), sampled, 1, None)
        return [tile.rgb for tile in tiles if isinstance(tile, CasePixels)], sampled[0].mpp

    return _Normalization(
        normalizer, get_slide_map=measure_slide_maps(normalizer, members, read_tiles, workers)
    )


def _train_folds(
    cases: Sequence[Case],
    normalizers: Mapping[str, Normalizer],
    templates: Sources | None,
    steps: int,
    progress: Progress | None,
) -> dict[str, dict[str, Normalizer]]:
    """Return, by method and group, a normalizer whose network was trained without that group."""
    groups = list(dict.fromkeys(case.group for case in cases))
    folds: dict[str, dict[str, Normalizer]] = {
        name: {} for name, normalizer in normalizers.items() if hasattr(normalizer.method, "model")
    }
    if len(groups) < 2 or not folds:
        raise InputError(
            "--leave-one-out (in Python, held_out_steps=) needs two groups or more, and dcgmm or dcgmm-spatial; "
            f"got groups {groups} and methods {list(normalizers)}"
        )
    if templates is None:
        raise InputError(
            "--leave-one-out (in Python, held_out_steps=) needs --template (templates=): each new network must "
            "measure the same template, or the groups are normalized toward different colors"
        )
    from isostain.network.training import gather, train

    assume_stain = normalizers[next(iter(folds))].method.assume_stain

    def report_progress(fold: int, done: int, _loss: float) -> None:
        if progress:
            progress(fold * steps + done, len(groups) * steps)

    for fold, group in enumerate(groups):
        training_groups = {
            str(case.path): (case.group, case.slide or case.name) for case in cases if case.group != group
        }
        pixel_sizes = {case.mpp for case in cases if case.group != group}
        mpp = pixel_sizes.pop() if len(pixel_sizes) == 1 else None
        slides = gather(
            list(training_groups),
            group_by=training_groups.get,
            mpp=mpp,
            force_mpp=True,
            assume_stain=assume_stain,
        )
        model = train(slides, steps=steps, fresh=True, progress=partial(report_progress, fold))
        for name, by_group in folds.items():
            options: dict[str, Any] = msgspec.structs.asdict(normalizers[name].method) | {"model": model}
            by_group[group] = Normalizer(normalizers[name].name, **options)
    return folds
