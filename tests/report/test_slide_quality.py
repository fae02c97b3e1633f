import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import find_tissue
from isostain.cli import app
from isostain.cohort.jobs import tissue as tissue_job
from isostain.io import write_image
from isostain.io.files.manifest_rows import Row
from isostain.phantom import LABORATORIES, phantom
from isostain.report import slide_quality
from isostain.report.staining import COLOR_COLUMNS, sample_stain_colors
from isostain.tissue.classes import BLUR, FOLD, PEN, TISSUE
from isostain.tissue.sampling.sources import make_array_source

PAGE_SCRIPT = """<script>addEventListener("load", () => {
  const images = [...document.images];
  document.body.textContent = JSON.stringify({
    names: [...document.querySelectorAll("tbody b")].map((name) => name.textContent),
    widths: images.map((image) => image.naturalWidth),
    bars: [...document.querySelectorAll("tbody i")].map((bar) => [bar.offsetWidth, bar.parentNode.textContent]),
    legend: [...document.querySelectorAll("#legend span")].map((entry) => entry.textContent),
    requests: performance.getEntriesByType("resource").length,
  });
});</script>"""


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, lab) in enumerate(
        {"a": "blue", "b": "blue", "=病理 &lt;": "blue", "red": "red"}.items()
    ):
        write_image(
            f"in/{name}.tif",
            phantom((128, 128), seed=seed, glass=0, staining=LABORATORIES[lab]).image,
            mpp=0.5,
        )
    write_image("in/glass.png", np.full((64, 64, 3), 245, np.uint8))
    Path("in/broken.png").write_bytes(b"\x89PNG")


def run_tissue(arguments=""):
    return CliRunner().invoke(app, f"tissue in -o out --workers 1 {arguments}".split())


def read_table():
    content = Path("out/tissue-report.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbfinput,")
    return list(csv.DictReader(content.decode("utf-8-sig").splitlines()))


def make_row(name, stain, lightness, artifact_fraction=0.0):
    colors = dict(zip(COLOR_COLUMNS, [lightness, 0, 0] * 2, strict=True))
    details = colors | {"stain": stain, "artifact_fraction": artifact_fraction}
    return Row(name, name, (0, 0), base="a", files=(), status="done", details=details)


def test_report_after_shards_is_complete_without_reading_finished_inputs(monkeypatch):
    assert "last shard" in run_tissue("--shard 1/2 --report").output
    assert not Path("out/tissue-report.html").exists()
    run_tissue("--shard 2/2 --report")
    rows = read_table()
    assert [(row["input"], row["status"]) for row in rows[:3]] == [
        ("broken.png", "failed"),
        ("glass.png", "blank"),
        ("red.tif", "done"),
    ]
    assert {row["input"] for row in rows[3:]} == {"a.tif", "b.tif", "'=病理 &lt;.tif"}
    assert float(rows[2]["stain_delta_e"]) > 3 * float(rows[3]["stain_delta_e"])
    page = Path("out/tissue-report.html").read_text("utf-8")
    assert all(row["reason"] and row["reason"][:20] in page for row in rows[:2])
    monkeypatch.setattr(tissue_job, "find_tissue", None)  # a call would fail its input
    assert "5 finished earlier" in run_tissue("--report").output
    assert (read_table(), Path("out/tissue-report.html").read_text("utf-8")) == (rows, page)


@pytest.mark.parametrize("focus_checked", [True, False])
def test_areas_and_assumed_stain_reach_table_and_summary(focus_checked, monkeypatch):
    def find_striped_tissue(source, **options):
        stripes = np.repeat([TISSUE, BLUR if focus_checked else TISSUE, FOLD, PEN], [12, 8, 4, 8])
        kinds = np.tile(stripes.astype(np.uint8), (32, 1))
        return replace(
            find_tissue(source, **options),
            kinds=kinds,
            _thumbnail=np.zeros((32, 32, 3), np.uint8),
            shape=(128, 128),
            mpp=1000 / 128,
            focus_checked=focus_checked,
        )

    monkeypatch.setattr(tissue_job, "find_tissue", find_striped_tissue)
    Path("in/glass.png").unlink()
    output = run_tissue("--report --assume-stain dab").output
    assert (
        f"Pen: 1.000 mm²; folds: 0.500 mm²; blur: {'1.000 mm²' if focus_checked else 'not checked'}" in output
    )
    row = read_table()[-1]
    expected = ("0.25", "0.625") if focus_checked else ("not checked", "0.375")
    assert (row["blur_mm2"], row["artifact_fraction"]) == expected
    assert (row["tissue_mm2"], row["pen_mm2"], row["fold_mm2"], row["stain"]) == (
        "0.75",
        "0.25",
        "0.125",
        "DAB",
    )


def test_staining_ignores_pixels_under_artifacts():
    image = phantom((192, 384), glass=0).image
    tissue = find_tissue(image)
    kinds = tissue.kinds.copy()
    kinds[:, kinds.shape[1] // 4 :] = FOLD
    tissue, darkened = replace(tissue, kinds=kinds), image.copy()
    darkened[:, 192:] //= 2
    np.testing.assert_array_equal(
        *(sample_stain_colors(make_array_source(pixels), tissue) for pixels in (image, darkened))
    )


def test_ranking_compares_slides_of_the_same_stain():
    rows = [
        make_row("typical", "H&E", 50),
        make_row("pale", "H&E", 65),
        make_row("folded", "H&E", 50, 0.4),
        make_row("only DAB", "DAB", 90),
        make_row("swapped", "swapped", 50),
    ]
    assert [(slide.name, slide.delta_e, slide.severity) for slide in slide_quality.rank_slides(rows)] == [
        ("swapped", None, 0),
        ("folded", 0, 2),
        ("pale", 15, 1.5),
        ("only DAB", None, 0),
        ("typical", 0, 0),
    ]


def test_thumbnails_shrink_to_fit_the_page_budget(monkeypatch):
    run_tissue()
    monkeypatch.setattr(slide_quality, "_MAX_THUMBNAIL_BYTES", 20 * 1500)
    slides = slide_quality.rank_slides(make_row(str(index), "H&E", 50) for index in range(20))
    slide_quality.write_quality_page(Path("page.html"), slides, Path("out"))
    images = re.findall(r'base64,([^"]*)', Path("page.html").read_text("utf-8"))
    assert len(images) == 20 and max(map(len, images)) <= 2000


def test_invalid_options_are_rejected_before_processing():
    Path("out").mkdir()
    Path("out/tissue-report.csv").write_text("user data")
    assert run_tissue("--report").exit_code and run_tissue("--assume-stain ink").exit_code
    assert CliRunner().invoke(app, ["tissue", "in/a.tif", "-o", "out/a.png", "--report"]).exit_code
    assert [path.read_text() for path in Path("out").iterdir()] == ["user data"]


def test_page_shows_thumbnails_legend_and_scale_bars_in_chromium(run_in_chromium):
    run_tissue("--report")
    page = Path("out/tissue-report.html").read_text("utf-8").replace(' loading="lazy"', "")
    assert run_in_chromium(page + PAGE_SCRIPT) == {
        "names": [row["input"].removeprefix("'") for row in read_table()],
        "widths": [384] * 5,
        "bars": [[60, " 20 µm"]] * 4,  # a panel of 192 pixels spans 64 µm
        "legend": ["Tissue", "Pen", "Fold", "Blur", "Border"],
        "requests": 0,
    }
