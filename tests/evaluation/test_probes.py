import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn.metrics import balanced_accuracy_score
from typer.testing import CliRunner

from isostain import Normalizer
from isostain.cli import app
from isostain.errors import InputError
from isostain.evaluation import evaluate_normalizers, find_cases
from isostain.evaluation.case_pixels import read_case_pixels
from isostain.evaluation.intervals import Estimate, bootstrap_accuracy
from isostain.evaluation.preprocessing import make_preprocessings
from isostain.evaluation.probes import _cross_validate, check_labels, probe_cohort
from isostain.io import write_image
from isostain.phantom import LABORATORIES, phantom

SLIDE_PATTERN = r"(\d)_"


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """SITE/CLASS/SLIDE_N.png: thick and thin tissue, in three stainings that differ more than the classes do."""
    directory = tmp_path_factory.mktemp("labeled")
    for lab in ("dark", "faded", "red"):
        stained = phantom((192, 128), staining=LABORATORIES[lab], glass=0).image
        for label, thickness in (("dense", 1.15), ("sparse", 0.85)):
            image = (255 * (stained / 255) ** thickness).astype(np.uint8)
            for slide, column in np.ndindex(3, 2):
                tile = image[64 * slide :, 64 * column :][:64, :64]
                write_image(directory / lab / label / f"{slide}_{column}.png", tile)
    return directory


@pytest.fixture(scope="module")
def cases(tiles):
    return find_cases(tiles, slides=SLIDE_PATTERN)


def encode_mean_color(tiles):
    return tiles.mean(axis=(1, 2))


def test_by_slide_normalization_improves_color_dependent_probe(cases):
    probes = evaluate_normalizers(
        cases, [Normalizer("reinhard")], by_slide=True, encoder=encode_mean_color
    ).probes
    assert probes.estimate_accuracy("original").value < 0.7
    assert probes.estimate_accuracy("original", "site").low > 1 / 3  # chance
    assert probes.estimate_gain("reinhard (by slide)").low > 0
    assert probes.estimate_gain("reinhard (by slide)", "site").high < 0
    assert probes.estimate_gain("original") == (0, 0, 0)


def test_by_slide_map_pools_tiles_of_all_classes(cases):
    normalizer, original = Normalizer("macenko"), read_case_pixels(cases[0].path)
    normalized, _ = make_preprocessings(cases, [normalizer], by_slide=True)["macenko (by slide)"].apply(
        cases[0], original
    )
    slide_tiles = sorted(cases[0].path.parents[1].glob("*/0_*.png"))
    assert len(slide_tiles) == 4
    np.testing.assert_array_equal(normalized, normalizer.mapping(slide_tiles)(original.rgb))


def test_probes_do_not_leak_slides_or_sites_into_test_split():
    """Features that only identify the slide would give 100% accuracy to a probe trained on the test slides."""
    rng, slides = np.random.default_rng(0), np.arange(60).repeat(8)
    correct = _cross_validate(rng.normal(size=(60, 300))[slides], slides // 3 % 2, slides % 3, slides)
    assert correct["site"].mean() < 0.5
    assert 0.35 < correct["held_out"].mean() < 0.65
    assert 0.35 < correct["one_site"].mean() < 0.65


def test_point_estimate_equals_balanced_accuracy():
    truth, predicted = np.random.default_rng(0).choice(3, (2, 200), p=[0.7, 0.2, 0.1])
    resamples = bootstrap_accuracy(truth == predicted, truth, np.arange(200) % 7, 0)
    assert resamples[0] == pytest.approx(balanced_accuracy_score(truth, predicted))


def test_confidence_intervals_have_nominal_coverage_with_correlated_tiles():
    """Resampling tiles instead of slides would give under 50% coverage."""
    rng, slides, covered = np.random.default_rng(0), np.arange(5).repeat(100), []
    for _ in range(200):
        sites = (rng.random(500) < rng.uniform(0.4, 1, 5)[slides] for _ in range(4))
        resamples = [
            bootstrap_accuracy(correct, np.arange(500) % 2, slides, seed)
            for seed, correct in enumerate(sites)
        ]
        _, low, high = Estimate.from_resamples(np.mean(resamples, axis=0))
        covered.append(low < 0.7 < high)
    assert 0.89 < np.mean(covered) < 0.99


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda case: replace(case, label=None), "has no label"),
        (lambda case: replace(case, slide=None), "give --slides"),
        (lambda case: replace(case, label="one"), "two classes"),
        (lambda case: replace(case, group="one"), "two sites"),
        (lambda case: replace(case, slide="one"), r"site dark has too few tiles or slides \(12 and 1\)"),
        (lambda case: replace(case, group="new") if "/0_0" in case.name else case, "site new has too few"),
        (lambda case: replace(case, label="rare") if "/0_0" in case.name else case, "class rare has too few"),
        (lambda case: replace(case, path=Path("a.svs")), "is a slide"),
    ],
)
def test_check_labels_rejects_insufficient_data(cases, change, cause):
    with pytest.raises(InputError, match=cause):
        check_labels(list(map(change, cases)))


@pytest.mark.parametrize(
    ("encode", "cause"),
    [(lambda tiles: tiles, "must return"), (lambda tiles: encode_mean_color(tiles) * np.nan, "NaN")],
)
def test_invalid_encoder_output_is_rejected(cases, encode, cause):
    with pytest.raises(InputError, match=cause):
        probe_cohort(cases, {}, encode)


def test_probes_tolerate_missing_class_and_unreadable_file(cases):
    cases = [replace(case, label="dense") if case.group == "red" else case for case in cases]
    probes = probe_cohort([*cases, replace(cases[0], path=Path("missing.png"))], {}, encode_mean_color)
    assert probes.description.startswith("36 tiles of 2 classes, from 9 slides at 3 sites")
    baseline = probe_cohort(cases, {}, encode_mean_color)
    for measure in probes.measures:  # the subtraction also fails on NaN
        assert (
            probes.estimate_accuracy("original", measure).value
            - baseline.estimate_accuracy("original", measure).value
            == 0
        )


def test_csv_provides_labels_and_slides(tiles):
    (tiles / "list.csv").write_text("Image,Site,Class,Slide\nred/dense/0_0.png,Leeds,none,A 1\n")
    (case,) = find_cases(tiles / "list.csv")
    assert (case.group, case.label, case.slide) == ("Leeds", "none", "A 1")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(image_size=64, **sizes)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text("{}")
    return directory


def test_evaluate_command_reports_probes(model_directory, tiles, tmp_path):
    arguments = [
        "evaluate",
        tiles,
        "-o",
        tmp_path,
        "--method",
        "reinhard",
        "--labels",
        "--slides",
        SLIDE_PATTERN,
    ]
    result = CliRunner().invoke(
        app, [*map(str, arguments), "--encoder", str(model_directory), "--encoder-size", "32"]
    )
    assert result.exit_code == 0, result.exception
    rows = csv.DictReader((tmp_path / "probes.csv").read_text("utf-8").splitlines())
    by_site = {
        row["site"]: row for row in rows if (row["method"], row["measure"]) == ("reinhard", "held_out")
    }
    mean = float(by_site.pop("")["accuracy"])
    assert mean == pytest.approx(np.mean([float(row["accuracy"]) for row in by_site.values()]), abs=1e-4)
    assert f"| reinhard | {100 * mean:.1f} (" in result.output
    assert f"<td>reinhard</td><td>{100 * mean:.1f} (" in (tmp_path / "report.html").read_text("utf-8")


def test_class_directories_are_rejected_as_slides(cases):
    with pytest.raises(InputError, match="SITE/CLASS/SLIDE"):
        probe_cohort([replace(case, slide=case.label) for case in cases], {}, encode_mean_color)
