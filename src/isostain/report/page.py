"""Render the report as one HTML file of bounded size, with its images embedded."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from isostain.color.pixels import Bytes
from isostain.evaluation.tables import Table, escape_unprintable
from isostain.io import atomic_output

_REPORT_PREFIX = b'<!doctype html>\n<html lang="en" data-isostain-report>'
_MAX_PREVIEW_BYTES = 12 * 10**6
_MAX_ENTRIES, _MAX_ROWS = 500, 200


class Preview(NamedTuple):
    label: str
    source: str  #: a data URL


class Entry(NamedTuple):
    """One input, as the page shows it."""

    name: str
    previews: Sequence[Preview] = ()
    kind: str = ""
    reasons: Sequence[str] = ()


class Plot(NamedTuple):
    title: str
    caption: str
    svg: bytes

    @property
    def source(self) -> str:
        return make_data_url("svg+xml", self.svg)


@dataclass
class Page:
    title: str
    counts: str
    tables: Sequence[Table]
    explanation: str  #: of the tables
    plot: Plot
    findings: list[Entry] = field(default_factory=list)
    examples: list[Entry] = field(default_factory=list)
    examples_caption: str = ""
    slider_title: str = "Before and after"
    class_maps: list[Preview] = field(default_factory=list)
    probes: tuple[Plot, Sequence[Table]] | None = None
    _remaining_bytes: int = _MAX_PREVIEW_BYTES

    def encode_previews(self, images: dict[str, Bytes], max_size: int) -> list[Preview]:
        """Encode `images` as JPEGs within `max_size` × `max_size`. Return [] if they exceed the remaining budget."""
        previews = []
        for label, rgb in images.items():
            image, file = Image.fromarray(rgb), io.BytesIO()
            image.thumbnail((max_size, max_size))
            image.save(file, "JPEG", quality=85, subsampling=0)  # chroma subsampling would alter colors
            previews.append(Preview(label, make_data_url("jpeg", file.getvalue())))
        byte_count = sum(len(preview.source) for preview in previews)
        if byte_count > self._remaining_bytes:
            return []
        self._remaining_bytes -= byte_count
        return previews

    def write(self, path: Path) -> None:
        write_page(
            path, "page.html", title=self.title, page=self, max_entries=_MAX_ENTRIES, max_rows=_MAX_ROWS
        )


def write_page(path: Path, template_name: str, *, title: str, **context: object) -> None:
    """Render a template of this package that extends base.html, with all text escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("isostain.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = _sanitize_text
    html = environment.get_template(template_name).render(context, title=title, version=version("isostain"))
    with atomic_output(path) as partial:
        partial.write_bytes(html.encode())


def is_report(path: Path) -> bool:
    """Return whether `path` is a report that isostain wrote."""
    try:
        with path.open("rb") as file:
            return file.read(len(_REPORT_PREFIX)) == _REPORT_PREFIX
    except OSError:
        return False


def make_data_url(subtype: str, data: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"


def _sanitize_text(text: str) -> str:
    """Escape unprintable characters, and elide the middle of text over 300 characters."""
    text = escape_unprintable(text)
    return text if len(text) <= 300 else f"{text[:100]}…{text[-200:]}"
