"""Look up a slide's map by name, for example among the files written by `--save-maps`."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from isostain.io.files.discovery import get_suffix, split_suffix
from isostain.maps.stain_map import MAP_SUFFIX, PixelMap, StainMap

_MAX_CACHED_MAPS = 128  # per loader worker; each takes 0.6 to 2 MB


def find_saved_maps(directory: PathLike) -> dict[str, Path]:
    """Return the map files under `directory`, keyed by relative path without `MAP_SUFFIX`."""
    paths = sorted(Path(directory).rglob(f"[!.]*{MAP_SUFFIX}"))
    return {path.relative_to(directory).as_posix().removesuffix(MAP_SUFFIX): path for path in paths}


class SlideMaps:
    """Looks up a map by slide name or path. Map files are loaded on demand into an LRU cache."""

    def __init__(self, maps: Mapping[str, PixelMap | PathLike] | PathLike) -> None:
        sources = maps if isinstance(maps, Mapping) else find_saved_maps(maps)
        if not sources:
            raise InputError(
                f"expected a dict of maps, or a directory with NAME{MAP_SUFFIX} files; got {maps}"
            )
        for source in sources.values():
            if not isinstance(source, PixelMap | str | os.PathLike):
                raise InputError(
                    f"expected a StainMap or its path for each slide, got {type(source).__name__}"
                )
        self._maps = {PurePath(str(name)).as_posix(): source for name, source in sources.items()}
        self._names_by_stem: dict[str, list[str]] = {}
        for name in self._maps:
            self._names_by_stem.setdefault(PurePath(_remove_suffix(name)).name, []).append(name)
        self._cache: dict[str, StainMap] = {}

    def __call__(self, slide: object) -> PixelMap:
        name = self._find_map_name(PurePath(str(slide)).as_posix())
        if isinstance(source := self._maps[name], PixelMap):
            return source
        self._cache[name] = mapping = self._cache.pop(name, None) or StainMap.load(source)
        for oldest in list(self._cache)[:-_MAX_CACHED_MAPS]:
            self._cache.pop(oldest, None)
        return mapping

    def _find_map_name(self, slide: str) -> str:
        """Return the name of the one map whose trailing path components match those of `slide`."""
        if slide in self._maps:
            return slide
        stem = _remove_suffix(slide)
        names = [
            name
            for name in self._names_by_stem.get(PurePath(stem).name, [])
            if _match_path_tails(_remove_suffix(name), stem)
        ]
        if len(names) > 1:  # the suffix may disambiguate them
            names = (
                [name for name in names if f"/{slide}".endswith(f"/{name}")]
                or [name for name in names if f"/{stem}".endswith(f"/{name}")]
                or names
            )
        if len(names) != 1:
            known_names = ", ".join(list(names or self._maps)[:5])
            raise InputError(
                f"the slide {slide} has {len(names) or 'no'} maps; there are maps for {known_names}"
            )
        return names[0]


def _match_path_tails(first_path: str, second_path: str) -> bool:
    return f"/{first_path}".endswith(f"/{second_path}") or f"/{second_path}".endswith(f"/{first_path}")


def _remove_suffix(name: str) -> str:
    """Remove only a known image or slide suffix, since slide names often contain dots."""
    return split_suffix(name)[0] if get_suffix(name) in IMAGE_SUFFIXES | SLIDE_SUFFIXES else name
