"""Commands never overwrite inputs, leak absolute paths, or label unnormalized tissue as normalized."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import isostain
from isostain import Normalizer, cli
from isostain.cohort import read_manifest
from isostain.errors import InputError, OutputError, UnmeasurableError
from isostain.io import is_normalized, read_image, write_image
from isostain.phantom import phantom
from isostain.slides.lazy import lazy_slide

TISSUE = phantom((448, 448), glass=0).image
CHANNEL_SWAPPED = np.ascontiguousarray(TISSUE[..., ::-1])
BLANK = np.full((64, 64, 3), 243, np.uint8)
POLYGON = json.dumps({"type": "Polygon", "coordinates": [[[0, 0], [400, 0], [400, 400], [0, 400], [0, 0]]]})


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command, *arguments):
    return CliRunner().invoke(cli.app, [*command.split(), *map(str, arguments)])


def write_slide(path, pixels=TISSUE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path, pixels, tile=(128, 128), description="Aperio Image Library\n|MPP = 0.5", metadata=None
    )


def list_outputs(directory="out"):
    return sorted(path.name for path in Path(directory).iterdir() if "manifest" not in path.name)


@pytest.mark.parametrize(
    ("command", "protected"),
    [
        ("nuclei case.svs -o annotations --regions annotations", "annotations/case.geojson"),
        ("nuclei case.svs -o annotations/case.geojson --regions annotations", "annotations/case.geojson"),
        (
            "nuclei case.svs -o annotations/case.geojson --regions annotations/case.geojson",
            "annotations/case.geojson",
        ),
        (
            "normalize case.svs -o annotations --save-maps --reference annotations/case.map.json",
            "annotations/case.map.json",
        ),
        (
            "patches case.svs -o annotations --save-maps --reference annotations/case.map.json",
            "annotations/case.map.json",
        ),
        ("normalize case.svs -o annotations --template annotations/case.ome.tif", "annotations/case.ome.tif"),
    ],
)
@pytest.mark.parametrize("flag", ["", "--overwrite"])
def test_side_inputs_are_never_overwritten(command, protected, flag):
    write_slide("case.svs")
    Path("annotations").mkdir()
    if protected.endswith(".geojson"):
        Path(protected).write_text(POLYGON)
    elif protected.endswith(".json"):
        Normalizer("reinhard").save(protected)
    else:
        write_image(protected, TISSUE)
    original = Path(protected).read_bytes()
    with pytest.raises(OutputError, match="never overwritten"):
        raise run_command(f"{command} {flag}").exception
    assert Path(protected).read_bytes() == original


@pytest.mark.parametrize("command", ["nuclei", "normalize", "patches"])
def test_single_regions_file_is_rejected_for_multiple_inputs(command):
    write_slide("in/a.svs")
    write_slide("in/b.svs")
    Path("a.geojson").write_text(POLYGON)
    with pytest.raises(InputError, match="regions of one slide"):
        raise run_command(f"{command} in -o out --regions a.geojson").exception


def test_unnormalized_tissue_is_omitted_by_default():
    for name, pixels in {"he.png": TISSUE, "swapped.png": CHANNEL_SWAPPED, "blank.png": BLANK}.items():
        write_image(f"in/{name}", pixels)
    write_slide("in/slide.svs", CHANNEL_SWAPPED)
    for _ in range(2):
        result = run_command("normalize in -o out")
        assert result.exit_code == 1 and "error: swapped.png was left out" in result.output
        assert list_outputs() == ["blank.png", "he.png"]

    result = run_command("normalize in -o out --keep-unnormalized")
    assert result.exit_code == 0 and "(2 finished earlier)" in result.output
    np.testing.assert_array_equal(read_image("out/swapped.png"), CHANNEL_SWAPPED)
    assert [name for name in list_outputs() if is_normalized(f"out/{name}")] == ["he.png"]

    assert run_command("normalize in -o out --report").exit_code == 1
    assert list_outputs()[2:] == [
        "report.csv",
        "report.html",
        "slide.ome.tif.outdated",
        "swapped.png.outdated",
    ]
    assert run_command("normalize in/swapped.png -o single.png").exit_code == 1
    assert not Path("single.png").exists()


def test_blank_tiles_of_unnormalized_group_are_written():
    write_image("in/swapped.png", CHANNEL_SWAPPED)
    write_image("in/blank.png", BLANK)
    assert run_command("normalize in -o out --group-by folder").exit_code == 1
    assert list_outputs() == ["blank.png"]


def test_overwrite_without_any_success_keeps_previous_outputs():
    write_image("in/a.png", TISSUE)
    run_command("normalize in -o out")
    normalized = Path("out/a.png").read_bytes()
    write_image("in/a.png", CHANNEL_SWAPPED)
    assert run_command("normalize in -o out --method macenko --overwrite").exit_code == 1
    assert Path("out/a.png").read_bytes() == normalized


@pytest.mark.parametrize(
    "command", ["normalize --group-by folder --report", "nuclei --regions", "patches", "tissue", "separate"]
)
def test_outputs_contain_no_parent_directory_names(command, tmp_path):
    inputs = tmp_path / "Jane Roe 1950" / "Roe scans"
    write_slide(inputs / "lab/a.svs")
    write_image(inputs / "lab/b.png", TISSUE)
    (inputs / "lab/broken.png").write_bytes(b"\x89PNG")
    regions = [inputs.with_name("annotations")] if command.endswith("--regions") else []
    for directory in regions:
        directory.mkdir()
        (directory / "a.geojson").write_text(POLYGON)
    run_command(command, *regions, inputs, "-o", tmp_path / "out", "--mpp", 0.5)
    rows = read_manifest("out", command.split()[0]).rows
    assert (rows["lab/a.svs"].input, rows["lab/a.svs"].status) == ("lab/a.svs", "done")
    assert rows["lab/broken.png"].status == "failed"
    for path in filter(Path.is_file, Path("out").rglob("*")):
        content = path.read_bytes()
        assert b"Jane Roe" not in content and b"Roe scans" not in content, path
        assert tmp_path.name.encode() not in content, path


def test_overwrite_keeps_user_files_with_version_2_manifest():
    write_slide("case.svs")
    run_command("patches case.svs -o out --format jpg")
    manifest = Path("out/patches-manifest.jsonl")
    header, row = map(json.loads, manifest.read_text().splitlines())
    header["version"], header["settings"]["isostain"], row["input"] = (
        2,
        "0.2.0",
        str(Path("case.svs").absolute()),
    )
    row = {key: row[key] for key in ("name", "input", "stamp", "base", "files", "status", "slide")}
    manifest.write_text(f"{json.dumps(header)}\n{json.dumps(row)}\n")
    shutil.copy("out/case/case_x0_y0.jpg", "out/case/favorite.jpg")
    assert run_command("patches case.svs -o out --format jpg --size 448 --overwrite").exit_code == 0
    assert list_outputs("out/case") == ["case_x0_y0.jpg", "favorite.jpg"]


@pytest.mark.parametrize(
    "call",
    [
        lambda path, **options: Normalizer().fit(path, **options),
        lambda path, **options: Normalizer().mapping(path, **options),
        lambda path, **options: isostain.find_tissue(path, **options),
        lambda path, **options: isostain.estimate_stains(path, **options),
        lambda path, **options: isostain.NormalizedSlide(path, **options).close(),
        lambda path, **options: isostain.normalize_slide(path, "out.ome.tif", **options),
        lambda path, **options: isostain.segment_slide(path, "out.csv", **options),
        lambda path, **options: lazy_slide(path, **options),
        lambda _, **options: isostain.segment_nuclei("case.tif", **options),
        lambda _, **options: isostain.separate_stains("case.tif", **options),
    ],
)
@pytest.mark.parametrize("path", ["case.svs", "case.tif"])
def test_mpp_contradicting_metadata_requires_force_mpp(call, path):
    write_slide("case.svs")
    write_image("case.tif", TISSUE, mpp=0.5)
    with pytest.raises(InputError, match=r"states 0\.5 µm per pixel.*force_mpp"):
        call(path, mpp=0.25)
    call(path, mpp=0.25, force_mpp=True)


@pytest.mark.parametrize(
    ("function", "output"), [(isostain.normalize_slide, "out.svs"), (isostain.segment_slide, "out.csv")]
)
def test_slide_modified_during_read_writes_no_output(function, output):
    write_slide("case.svs")
    with pytest.raises(InputError, match="modified while it was read"):
        function("case.svs", output, progress=lambda *_: os.utime("case.svs", (1, 1)))
    assert not Path(output).exists()


def test_normalize_slide_rejects_unnormalized_tissue_by_default():
    write_slide("case.svs", CHANNEL_SWAPPED)
    with pytest.raises(UnmeasurableError, match="keep_unnormalized"):
        isostain.normalize_slide("case.svs", "out.svs")
    assert not Path("out.svs").exists()


def test_modifying_any_dicom_file_invalidates_result(data):
    shutil.copytree(data / "slides/dicom-boxes", "in")
    run_command("tissue in -o out")
    for path in Path("in").iterdir():
        assert "finished earlier" in run_command("tissue in -o out").output
        path.touch()
        assert "finished earlier" not in run_command("tissue in -o out").output


def test_bit_depth_option_resolves_ambiguous_file():
    tifffile.imwrite("camera.tif", np.rint(TISSUE * (4095 / 255)).astype(np.uint16))
    result = run_command("normalize camera.tif -o out")
    assert result.exit_code == 1 and "--bit-depth" in result.output
    assert run_command("normalize camera.tif -o out --bit-depth 12").exit_code == 0
    assert np.abs(read_image("out/camera.tif") / 257 - Normalizer().transform(TISSUE)).mean() < 1
    with pytest.raises(InputError, match="ambiguous"):
        read_image("camera.tif")


def test_commands_use_stored_frame_of_rotated_image():
    pixels = TISSUE[:200]
    write_image("rotated.png", pixels, orientation=6)
    for command in ("nuclei --mpp 0.5", "normalize", "separate --pictures"):
        assert run_command(f"{command} rotated.png -o out").exit_code == 0
    table = np.genfromtxt("out/rotated.csv", delimiter=",", names=True)
    expected = isostain.segment_nuclei(pixels, mpp=0.5).measurements
    np.testing.assert_allclose([table["x_px"], table["y_px"]], [expected.x_px, expected.y_px], atol=1e-3)
    np.testing.assert_array_equal(read_image("out/rotated.png"), np.rot90(Normalizer().transform(pixels), -1))
    assert read_image("out/rotated.eosin.png").shape == (448, 200, 3)
