import csv

import numpy as np
import pytest
import tifffile
from skimage import color
from typer.testing import CliRunner

from isostain import Normalizer, estimate_stains, separate_stains
from isostain.cli import app
from isostain.color.stains import Stains, make_mixing_matrix, make_unmixing_matrix
from isostain.errors import InputError, UnmeasurableError
from isostain.io import open_slide, read_image, write_image
from isostain.phantom import Staining, phantom

TRUTH = phantom((256, 320), noise=0)
DAB = phantom((256, 256), noise=0, staining=Staining((0.65, 0.7, 0.29), (0.268, 0.57, 0.776), 1, 2))
QUPATH = (
    """setColorDeconvolutionStains('{"Name" : "H-DAB default", "Stain 1" : "Hematoxylin", "Values 1" : """
    """"0.65111 0.70119 0.29049", "Stain 2" : "DAB", "Values 2" : "0.26917 0.56824 0.77759", """
    """"Background" : " 246 244 246"}');"""
)


def compute_mean_error(separation, truth):
    return np.abs(np.moveaxis(separation.concentrations[:2], 0, -1) - truth.concentrations).mean()


@pytest.mark.parametrize(
    ("stains", "max_error"), [(TRUTH.vectors, 0.01), ("macenko", 0.02), ("vahadane", 0.04)]
)
def test_concentrations_match_ground_truth(stains, max_error):
    separation = separate_stains(TRUTH.image, stains)
    assert compute_mean_error(separation, TRUTH) < max_error
    assert np.abs(separation["residual"]).mean() < 0.01
    assert separation.stains.white == pytest.approx(TRUTH.staining.white, abs=1)


@pytest.mark.parametrize("stains", ["H-DAB", QUPATH, "0.65 0.7 0.29, 0.268 0.57 0.776"])
def test_dab_is_separated_with_explicit_vectors(stains):
    assert compute_mean_error(separate_stains(DAB.image, stains), DAB) < 0.015


def test_dab_is_not_estimated_as_eosin():
    with pytest.raises(UnmeasurableError, match="give the stains"):
        separate_stains(DAB.image)


def test_three_stain_separation_matches_scikit_image():
    vectors = color.rgb_from_hed / np.linalg.norm(color.rgb_from_hed, axis=1, keepdims=True)
    image = (TRUTH.image + 1.0) / 256  # isostain adds 1 to each level
    expected = color.separate_stains(image, np.linalg.inv(vectors), channel_axis=-1) * np.log(1e6)
    actual = separate_stains(TRUTH.image, color.rgb_from_hed, white=255).concentrations
    np.testing.assert_allclose(np.moveaxis(actual, 0, -1).clip(0), expected, atol=1e-4)


def test_concentrations_are_independent_of_dtype_layout_and_batching():
    image = TRUTH.image
    expected = separate_stains(image).concentrations
    for variant in (image.astype(np.uint16) * 257, image / 255, np.asfortranarray(image)):
        np.testing.assert_allclose(separate_stains(variant).concentrations, expected, atol=1e-4)
    assert np.array_equal(separate_stains(image.transpose(2, 0, 1), channel_axis=0).concentrations, expected)
    batch = separate_stains(np.stack([image] * 5), estimate_stains(image), workers=2).concentrations
    assert np.array_equal(batch[:, 4], expected)


def test_background_and_transparent_pixels_have_zero_concentration():
    assert np.abs(separate_stains(np.full((64, 64, 3), 238, np.uint8)).concentrations).max() < 1e-5
    image = np.dstack([TRUTH.image, np.full(TRUTH.glass.shape, 255, np.uint8)])
    image[:64] = 0
    assert not separate_stains(image).concentrations[:, :64].any()


def test_single_stain_rendering_matches_phantom():
    hematoxylin_only = phantom((256, 320), noise=0, staining=Staining(eosin_strength=0)).image
    assert (
        np.abs(separate_stains(TRUTH.image).picture("hematoxylin") - hematoxylin_only.astype(int)).mean() < 2
    )


@pytest.mark.parametrize(
    ("stains", "cause"),
    [
        ("H&X", "cannot read the stains"),
        ("1 2 3 4", "2 or 3 stains"),
        ([[1, 1, 0], [2, 2, 0]], "too alike"),
        ([[1, 0, 0], [0, 1, 0], [1, 1, 0]], "too alike"),
        ([[1, 1, 0], [0, 0, 0]], "positive optical density"),
        ([[1, 1, np.nan], [0, 1, 0]], "finite"),
        (QUPATH[:120], "cannot read the stains"),
        (QUPATH.replace('"DAB"', '"hematoxylin"'), "different names"),
    ],
)
def test_invalid_stains_error_names_cause(stains, cause):
    with pytest.raises(InputError, match=cause):
        Stains.from_value(stains)


def test_stain_name_is_sanitized_against_path_traversal():
    assert Stains.from_value(QUPATH.replace('"DAB"', '"../../Fast Red"')).names == (
        "hematoxylin",
        "-fast-red",
    )


def test_white_point_on_unit_scale_is_rejected():
    with pytest.raises(InputError, match="from 64 to 255"):
        separate_stains(TRUTH.image / 255, white=0.95)


def run_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_separate_command_processes_directory(tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    write_image(directory / "a.png", TRUTH.image)
    write_image(directory / "brown.png", DAB.image)
    assert run_cli("separate", directory, "-o", tmp_path / "out", "--pictures").exit_code == 1
    separation = separate_stains(TRUTH.image)
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.stains.tif"), separation.concentrations)
    assert np.array_equal(read_image(tmp_path / "out/a.eosin.png"), separation.picture("eosin"))
    with (tmp_path / "out/separate-manifest.csv").open(encoding="utf-8-sig") as file:
        done, failed = csv.DictReader(file)
    assert np.array(done["eosin vector"].split(), float) == pytest.approx(
        separation.stains.vectors[1], abs=1e-5
    )
    assert "give the stains" in failed["reason"]


def test_separate_command_renders_each_stain_of_slide(tmp_path):
    image = np.tile(DAB.image, (2, 2, 1))
    tifffile.imwrite(tmp_path / "case.svs", image, tile=(256, 256))
    assert (
        run_cli("separate", tmp_path / "case.svs", "-o", tmp_path / "out", "--stains", QUPATH).exit_code == 0
    )
    with open_slide(tmp_path / "out/case.dab.ome.tif") as slide:
        rendered = slide.read(0, 0, 0, 512, 512).astype(int)
    assert np.abs(rendered - separate_stains(image, QUPATH).picture("dab")).mean() < 4  # allows for JPEG loss


@pytest.mark.parametrize(
    "stains", ["0.65,0.7,0.29,0.268,0.57,0.776", "0.65 0.7 0.29, 0.268 0.57 0.776", "H-DAB"]
)
def test_normalize_command_accepts_numeric_reference(stains, tmp_path):
    write_image(tmp_path / "a.png", TRUTH.image)
    reference_options = ["--set", f"target_stains={stains}", "--set", "target_maxima=1.5,1"]
    result = run_cli(
        "normalize", tmp_path / "a.png", "-o", tmp_path / "b.png", "--method", "macenko", *reference_options
    )
    assert result.exit_code == 0
    expected = Normalizer("macenko", target_stains="H-DAB", target_maxima=(1.5, 1)).transform(TRUTH.image)
    assert np.array_equal(read_image(tmp_path / "b.png"), expected)


@pytest.mark.parametrize(
    "value",
    [
        "[[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]]",
        "0.5626 0.2159\r\n0.7201 0.8012\r\n0.4062 0.5581\r\n",
        "56.26\t21.59\n72.01\t80.12\n40.62\t55.81",
        "[0.5626 0.2159; 0.7201 0.8012; 0.4062 0.5581];",
        "56.26 21.59, 72.01 80.12, 40.62 55.81",
        "np.array([[0.5626, 0.2159],\n [0.7201, 0.8012],\n [0.4062, 0.5581]])",
        "0.5626, 0.2159, 0.7201, 0.8012, 0.4062, 0.5581",
        "[[0.5626, 0.2159, 0], [0.7201, 0.8012, 0], [0.4062, 0.5581, 0]]",
        np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]]),
        "0.5626 0.7201 0.4062 0.2159 0.8012 0.5581",
        "56.26,72.01,40.62,21.59,80.12,55.81",
        "(0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581), (0, 0, 0)",
    ],
    ids=range(12),
)
def test_vectors_are_parsed_as_rows_or_columns(value):
    expected = [[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]]
    np.testing.assert_allclose(Stains.from_value(value).vectors, expected, atol=1e-3)


def test_three_stain_matrix_orientation_is_inferred_from_unit_length():
    rows = Stains.from_value("H&E-DAB").vectors
    for value in (rows, rows.T, str(rows.T.round(2))):
        np.testing.assert_allclose(Stains.from_value(value).vectors, rows, atol=0.01)


def test_stains_are_parsed_from_qupath_script():
    call = " ".join(QUPATH.replace("DAB", "Red").split())
    script = f"if (x) {{ y() }}\n// {call}\n/* old:\n{call} */\n{QUPATH}\nrunPlugin('Cells', '{{\"sigma\": 1.5}}')\n"
    assert Stains.from_value(script).names == ("hematoxylin", "dab")
    with pytest.raises(InputError, match="more than once"):
        Stains.from_value(script + call)


@pytest.mark.parametrize("stain_count", [2, 3])
def test_unmixing_matrix_is_inverse_of_mixing_matrix(stain_count):
    for vectors in np.random.default_rng(0).random((20, stain_count, 3)):
        assert make_unmixing_matrix(vectors) == pytest.approx(np.linalg.inv(make_mixing_matrix(vectors)))
