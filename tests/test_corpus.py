"""The scripts in scripts/corpus, on a git repository with a Deep Zoom pyramid of a phantom."""

import importlib
import math
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from isostain.network.training.corpus import iter_corpus
from isostain.network.training.tissue.slides import load_training_set
from isostain.phantom import Staining, phantom
from isostain.simulation.scanner import add_noise, quantize_levels
from isostain.tissue.classes import BACKGROUND, TISSUE

SCRIPT_DIRECTORY = Path(__file__).parents[1] / "scripts" / "corpus"
HEIGHT, WIDTH, TILE_SIZE = 800, 1600, 254
TISSUE_BOX = np.s_[160:672, 480:1120]
MPP, OVERVIEW_DOWNSAMPLE, LABEL_DOWNSAMPLE = 1.0, 4, 8
DESCRIPTOR = f"""<Image xmlns="http://schemas.microsoft.com/deepzoom/2008" Format="jpeg" Overlap="1"
TileSize="{TILE_SIZE}"><Size Height="{HEIGHT}" Width="{WIDTH}"/></Image>"""
PROPERTIES = f"""<image xmlns="http://www.vips.ecs.soton.ac.uk//dzsave"><properties><property>
<name>xres</name><value type="gdouble">{1000 / MPP}</value></property></properties></image>"""


@pytest.fixture(scope="module")
def source():
    levels = np.full((HEIGHT, WIDTH, 3), Staining().white, np.float32)
    pixels = quantize_levels(add_noise(levels, 1, np.random.default_rng(0)))
    pixels[TISSUE_BOX] = phantom(pixels[TISSUE_BOX].shape[:2], mpp=MPP, glass=0).image
    return Image.fromarray(pixels)


def commit_pyramid(image, directory):
    """Commit the three deepest levels of the slide HE to a new repository, and return the commit."""
    for index in range(3):
        level = image.reduce(2**index)
        level_directory = directory / "HE_files" / str(math.ceil(math.log2(WIDTH)) - index)
        level_directory.mkdir(parents=True)
        for x, y in product(range(0, level.width, TILE_SIZE), range(0, level.height, TILE_SIZE)):
            end = min(x + TILE_SIZE + 1, level.width), min(y + TILE_SIZE + 1, level.height)
            tile = level.crop((max(x - 1, 0), max(y - 1, 0), *end))
            tile.save(level_directory / f"{x // TILE_SIZE}_{y // TILE_SIZE}.jpeg", quality=98, subsampling=0)
    (directory / "HE.dzi").write_text(DESCRIPTOR)
    (directory / "HE_files" / "vips-properties.xml").write_text(PROPERTIES)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add a slide"]):
        subprocess.run([*git, *arguments], cwd=directory, check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=directory, text=True).strip()


@pytest.fixture(scope="module")
def clones_directory(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clones")
    commit = commit_pyramid(source, directory / "case")
    (directory / "atlas.csv").write_text(
        f"case,slide,stain,split,commit\ncase,HE,H&E,train,{commit[:10]}\nabsent,HE,H&E,train,0\n"
    )
    (directory / "review.json").write_text("{}")
    return directory


@pytest.fixture(scope="module")
def make_corpus(clones_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(SCRIPT_DIRECTORY)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the import sets it
        script = importlib.import_module("make")
        # The script reads atlas.csv and review.json from its own directory.
        monkeypatch.setattr(script, "__file__", str(clones_directory / "make.py"))
        yield script.make_corpus
    for path in SCRIPT_DIRECTORY.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture(scope="module")
def corpus_directory(make_corpus, clones_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    make_corpus(clones_directory, directory)
    return directory


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_record_has_mpp_and_white_point(corpus_directory):
    ((_, slide),) = iter_corpus(corpus_directory, "train")
    assert (slide.mpp, slide.is_mpp_recorded, slide.overview.downsample) == (MPP, True, OVERVIEW_DOWNSAMPLE)
    assert slide.white_point == pytest.approx(Staining().white, abs=1.5)
    assert not list(iter_corpus(corpus_directory, "validation"))


def test_images_equal_source_within_jpeg_error(corpus_directory, source):
    ((directory, slide),) = iter_corpus(corpus_directory)
    assert sorted((region.x, region.y) for region in slide.regions) == [(0, 0), (768, 0)]
    for region in [slide.overview, *slide.regions]:
        image, level = Image.open(directory / region.path), source.reduce(region.downsample)
        x, y = region.x // region.downsample, region.y // region.downsample
        expected = np.float32(level.crop((x, y, x + image.width, y + image.height)))
        is_stained = expected[..., 1] < 220
        error, shifted_error = (
            np.abs(np.roll(image, shift, axis=1) - expected)[is_stained].mean() for shift in (0, 1)
        )
        assert error < 5
        assert error < 0.5 * shifted_error


def test_labels_match_known_tissue(corpus_directory):
    labels = np.asarray(Image.open(corpus_directory / "atlas/case.HE/labels.png"))
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[TISSUE_BOX] = True
    expected = expected[::LABEL_DOWNSAMPLE, ::LABEL_DOWNSAMPLE]
    assert labels.shape == expected.shape
    assert np.mean(labels[expected] == TISSUE) > 0.95
    assert (labels[~ndimage.binary_dilation(expected, iterations=3)] == BACKGROUND).all()


def test_rerun_writes_nothing_and_lists_missing_clones(
    make_corpus, clones_directory, corpus_directory, capsys
):
    modification_times = {path: path.stat().st_mtime_ns for path in corpus_directory.rglob("*")}
    make_corpus(clones_directory, corpus_directory)
    assert {path: path.stat().st_mtime_ns for path in corpus_directory.rglob("*")} == modification_times
    assert "pathologyatlas/absent" in capsys.readouterr().out


@pytest.mark.parametrize("deleted_name", ["slide.json", "labels.png"])
def test_interrupted_run_resumes_with_same_result(
    make_corpus, clones_directory, corpus_directory, tmp_path, deleted_name
):
    make_corpus(clones_directory, tmp_path)
    (tmp_path / "atlas/case.HE" / deleted_name).unlink()
    make_corpus(clones_directory, tmp_path)
    assert read_files(tmp_path) == read_files(corpus_directory)


def test_training_set_aligns_labels_with_regions(corpus_directory, tmp_path):
    (slide,) = load_training_set(corpus_directory, tmp_path).slides["atlas"]
    assert [image.mpp for image in (slide.overview, *slide.regions)] == [OVERVIEW_DOWNSAMPLE * MPP, MPP, MPP]
    for region in slide.regions:
        is_stained = region.pyramid[3][..., 1] < 235  # at the labels' resolution
        assert np.mean((region.labels == TISSUE) == is_stained) > 0.95
