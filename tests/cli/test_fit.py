from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import Normalizer
from isostain.cli import app
from isostain.io import read_image, write_image
from isostain.phantom import Staining, phantom


@pytest.fixture(autouse=True)
def tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, strength in {"a": 0.9, "b": 1.0, "c": 1.1, "[odd]": 2.5, "d": 0.8}.items():
        staining = Staining(hematoxylin_strength=strength, eosin_strength=strength)
        write_image(f"tiles/{name}.png", phantom((128, 128), staining=staining).image)


def run_fit(arguments):
    return CliRunner().invoke(app, ["fit", *arguments.split()])


def test_fit_saves_average_reference_with_method_options():
    assert run_fit("tiles -o lab.json --method reinhard --set white=240 --mpp 0.5").exit_code == 0
    assert (
        Normalizer.load("lab.json").to_stored_reference()
        == Normalizer("reinhard", white=240).fit("tiles", mpp=0.5).to_stored_reference()
    )


def test_choose_typical_selects_and_draws_median_image():
    write_image("tiles/blank.png", np.full((64, 64, 3), 243, np.uint8))
    result = run_fit("tiles -o lab.json --choose typical --picture choice.png")
    assert "Chose tiles/b.png, of 5" in result.output
    assert "blank.png cannot be a template" in result.output
    assert (
        Normalizer.load("lab.json").to_stored_reference()
        == Normalizer().fit("tiles/b.png").to_stored_reference()
    )
    mean_color = read_image("choice.png")[2:194, 2:194].mean(axis=(0, 1))
    assert mean_color == pytest.approx(read_image("tiles/b.png").mean(axis=(0, 1)), abs=1)


def test_choose_robust_excludes_and_reports_outlier():
    assert "tiles/[odd].png: its colors are far" in run_fit("tiles -o lab.json --choose robust").output
    expected = Normalizer().fit([f"tiles/{name}.png" for name in "abcd"]).reference.profile.anchors
    assert Normalizer.load("lab.json").reference.profile.anchors == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tiles -o kept.json", "exists"),
        ("tiles -o tiles/a.png --overwrite", "is an input"),
        ("tiles -o lab.json --choose typical --picture tiles/a.png --overwrite", "is an input"),
        ("tiles -o lab.json --picture choice.png", "give both"),
        ("tiles -o lab.json --choose best", "typical or robust"),
        ("empty -o lab.json", "no images"),
    ],
)
def test_invalid_arguments_modify_no_file(arguments, message):
    Path("kept.json").write_text("mine")
    Path("empty").mkdir()
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert message in str(run_fit(arguments).exception)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
