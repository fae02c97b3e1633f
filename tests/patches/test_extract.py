import json

import distributed
import h5py
import numpy as np
import openslide
import pytest
import webdataset
from PIL import Image
from typer.testing import CliRunner

from isostain import NormalizedSlide, Normalizer, StainMap, extract_patches
from isostain.cli import app
from isostain.errors import InputError, OutputError
from isostain.io import read_image
from isostain.io.slides.base import composite_rgba


def crop_patches(image, coords, size):
    image = np.pad(image, ((0, size), (0, size), (0, 0)), constant_values=255)
    return np.stack([image[y : y + size, x : x + size] for x, y in coords])


def read_openslide_patches(slide, coords, level, size):
    return np.stack([composite_rgba(slide.read_region(xy, level, (size, size))) for xy in coords.tolist()])


def run_patches(*arguments):
    return CliRunner().invoke(app, ["patches", *map(str, arguments)])


def test_command_applies_slide_map_to_each_patch(slide_path, pixels, read_patch_file, tmp_path):
    result = run_patches(
        slide_path.parent,
        "-o",
        tmp_path,
        "--size",
        128,
        "--patch-mpp",
        0.5,
        "--assume-stain",
        "HE",
        "--save-maps",
    )
    assert "30 patches" in result.output
    coords, images, _ = read_patch_file(tmp_path / "case.1.h5")
    expected = Normalizer(assume_stain="HE").mapping(slide_path)(pixels)
    assert np.abs(expected.astype(int) - pixels).mean() > 2
    assert np.array_equal(images, crop_patches(expected, coords, 128))
    assert np.array_equal(StainMap.load(tmp_path / "case.1.map.json")(pixels), expected)
    preview = read_image(tmp_path / "case.1.patches.jpg").astype(int)
    assert (preview[128, :640, 1] > preview[128, :640, 0]).all()  # outlined, where there is tissue
    assert preview[128, 660:].min() > 200


@pytest.mark.parametrize(("mpp", "patch_mpp"), [(0.5, 0.5), (0.25, 0.5), (0.5, 2), (0.23, 0.5), (0.25, 1.5)])
def test_clam_and_trident_attributes_describe_same_areas(
    make_slide, read_patch_file, mpp, patch_mpp, tmp_path
):
    path = make_slide(tmp_path / "a.tiff", mpp=mpp)
    extract_patches(path, tmp_path / "a.h5", size=64, patch_mpp=patch_mpp, normalize=False)
    coords, images, attributes = read_patch_file(tmp_path / "a.h5")
    extent = round(
        attributes["patch_size"] * attributes["level0_magnification"] / attributes["target_magnification"]
    )
    assert extent == attributes["patch_size_level0"] == round(64 * patch_mpp / mpp)
    assert (attributes["level0_width"], attributes["level0_height"], attributes["name"]) == (896, 768, "a")
    with openslide.OpenSlide(path) as slide:
        assert tuple(attributes["level_dim"]) == slide.level_dimensions[attributes["patch_level"]]
        clam = read_openslide_patches(slide, coords, attributes["patch_level"], attributes["patch_size"])
        trident = read_openslide_patches(slide, coords, 0, extent)
    for tool_patches in clam, trident:
        resized = np.stack([Image.fromarray(patch).resize((64, 64)) for patch in tool_patches])
        assert np.abs(resized.astype(int) - images).mean() < 2
        assert np.abs(resized.astype(int) - images[::-1]).mean() > 6


def test_coordinates_use_openslide_canvas_frame(leica, read_patch_file, write_coords, tmp_path):
    path, _, origin = leica
    extract_patches(path, tmp_path / "a.h5", size=400, min_tissue=0, normalize=False, coords_only=True)
    write_coords(tmp_path / "given.h5", np.add([[7, 9], [400, 0]], origin), patch_size=50, patch_level=0)
    extract_patches(path, tmp_path / "b.h5", coords=tmp_path / "given.h5", normalize=False)
    assert {tuple(xy) for xy in read_patch_file(tmp_path / "a.h5")[0] - origin} <= {
        (x, y) for x in (0, 400, 800, 1200) for y in (0, 400, 800)
    }
    coords, images, _ = read_patch_file(tmp_path / "b.h5")
    with openslide.OpenSlide(path) as slide:
        assert np.array_equal(images, read_openslide_patches(slide, coords, 0, 50))


def test_spatial_map_is_applied_with_margin(slide_path, read_patch_file, tmp_path):
    normalizer = Normalizer("dcgmm-spatial", assume_stain="H&E")
    extract_patches(slide_path, tmp_path / "a.h5", normalizer, size=300)
    coords, images, _ = read_patch_file(tmp_path / "a.h5")
    with NormalizedSlide(slide_path, normalizer) as slide:
        for (x, y), image, expected in zip(
            coords, images, read_openslide_patches(slide, coords, 0, 300), strict=True
        ):
            assert np.array_equal(image[: 768 - y, : 896 - x], expected[: 768 - y, : 896 - x])


@pytest.mark.parametrize(("file_format", "key", "max_error"), [("tar", "png", 0), ("tar-jpg", "jpg", 3)])
def test_webdataset_reads_the_shards(slide_path, pixels, file_format, key, max_error, tmp_path, monkeypatch):
    monkeypatch.setattr("isostain.patches.writer.SHARD_BYTES", 100_000)
    run = extract_patches(slide_path, tmp_path, size=128, file_format=file_format, normalize=False)
    shards = sorted(map(str, tmp_path.glob("case.1-0000??.tar")))
    assert len(shards) == len(run.rows[0].outputs) - 1 > 2
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    assert {sample["json"]["status"] for sample in samples} == {"unnormalized"}
    assert len({sample["__key__"] for sample in samples}) == len(samples) == 30
    assert {(sample["json"]["slide"], sample["json"]["mpp"]) for sample in samples} == {("case.1", 0.5)}
    expected = crop_patches(pixels, [sample["json"]["coords"] for sample in samples], 128)
    assert np.abs(np.stack([sample[key] for sample in samples]).astype(int) - expected).mean() <= max_error


@pytest.mark.parametrize(("file_format", "max_error"), [("png", 0), ("jpg", 3)])
def test_patch_file_names_contain_coordinates(slide_path, pixels, file_format, max_error, tmp_path):
    result = run_patches(
        slide_path,
        "-o",
        tmp_path,
        "--size",
        256,
        "--overlap",
        64,
        "--min-tissue",
        0.9,
        "--format",
        file_format,
        "--no-normalize",
    )
    assert result.exit_code == 0
    # The patches at y = 576 are a quarter padding, so under 0.9 tissue.
    coords_by_name = {f"case.1_x{x}_y{y}.{file_format}": (x, y) for x in (0, 192, 384) for y in (0, 192, 384)}
    assert {path.name for path in (tmp_path / "case.1").iterdir()} == set(coords_by_name)
    images = np.stack([read_image(tmp_path / "case.1" / name) for name in coords_by_name])
    assert np.abs(images.astype(int) - crop_patches(pixels, coords_by_name.values(), 256)).mean() <= max_error


def test_regions_select_patches_by_center(slide_path, normalizer, read_patch_file, tmp_path):
    ring = [[100, 100], [330, 100], [330, 200], [100, 200], [100, 100]]
    (tmp_path / "roi.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    extract_patches(slide_path, tmp_path / "a.h5", normalizer, size=128, regions=tmp_path / "roi.geojson")
    assert read_patch_file(tmp_path / "a.h5")[0].tolist() == [[128, 128], [256, 128]]


CLAM = {"patch_size": 64, "patch_level": 1, "downsample": (4.0, 4.0), "name": "case.1"}
TRIDENT = {"patch_size": 64, "level0_magnification": 20, "target_magnification": 5, "overlap": 0}


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("patches/case.1.h5", CLAM),
        ("case.1.h5", {"patch_size": 64, "patch_level": 1}),
        ("case.1.h5", CLAM | {"level_dim": (224, 192), "downsampled_level_dim": (224, 192)}),
        ("case.1.h5", CLAM | {"level_dim": (224, 192), "patch_level": 2}),  # of a pyramid with more levels
        ("patches/case.1_patches.h5", TRIDENT | {"patch_size_level0": 256, "level0_width": 896}),
        ("case.1_patches.h5", TRIDENT),
    ],
)
def test_input_coordinates_keep_order_and_extent(
    slide_path, read_patch_file, write_coords, name, attributes, tmp_path
):
    input_coords = np.array([[400, 260], [400, 4], [0, 0], [800, 700], [0, 0]])  # one extends past the edge
    write_coords(tmp_path / "external" / name, input_coords, **attributes)
    assert (
        run_patches(
            slide_path, "-o", tmp_path / "out", "--coords", tmp_path / "external", "--no-normalize"
        ).exit_code
        == 0
    )
    coords, images, _ = read_patch_file(tmp_path / "out/case.1.h5")
    assert np.array_equal(coords, input_coords)
    level = np.pad(read_level(slide_path, 1), ((0, 64), (0, 64), (0, 0)), constant_values=255)
    assert np.array_equal(images, crop_patches(level, input_coords // 4, 64))


def read_level(path, level):
    with openslide.OpenSlide(path) as slide:
        return np.array(slide.read_region((0, 0), level, slide.level_dimensions[level]).convert("RGB"))


def test_coords_only_output_reproduces_patches(make_slide, normalizer, read_patch_file, tmp_path):
    path = make_slide(tmp_path / "in/a.tiff", mpp=0.23)
    extract_patches(path, tmp_path / "coords", size=96, coords_only=True)
    extract_patches(path, tmp_path / "direct", normalizer, size=96)
    extract_patches(path, tmp_path / "again", normalizer, coords=tmp_path / "coords")
    assert read_patch_file(tmp_path / "coords/a.h5")[1] is None
    assert np.array_equal(
        read_patch_file(tmp_path / "again/a.h5")[1], read_patch_file(tmp_path / "direct/a.h5")[1]
    )


@pytest.mark.parametrize(
    ("coords", "attributes", "message"),
    [
        ([[0, 0], [896, 0]], CLAM, "such as (896, 0), lie outside"),
        ([[0, -1]], CLAM, "lie outside"),
        ([[0, np.nan]], CLAM, "lie outside"),
        ([[0.5, 0]], CLAM, "whole pixels"),
        ([[0, 0, 0]], CLAM, "must be (n, 2)"),
        ([[0, 0]], TRIDENT | {"level0_width": 9000}, "for a slide of 9000 × 768"),
        ([[0, 0]], {"patch_size": 64, "patch_level": 5}, "for level 5"),
        ([[0, 0]], CLAM | {"level_dim": (225, 192)}, "level_dim is 225 × 192 at patch_level=1"),
        ([[0, 0]], CLAM | {"level_dim": (224, 192), "downsample": (8, 8)}, "another size"),
        ([[0, 0]], {"patch_size": 64, "level_dim": (896, 769), "downsample": (1, 1)}, "another size"),
        ([[0, 0]], {"patch_size": 64, "level_dim": (224, 192)}, "another size"),
        ([[0, 0]], CLAM | {"level_dim": (224, 192), "downsampled_level_dim": (112, 96)}, "ambiguous"),
        ([[0, 0]], CLAM | {"level_dim": (224, 192), "downsampled_level_dim": (150, 96)}, "an integer"),
        ([[0, 0]], {"patch_size": 0}, "not positive"),
        ([[0, 0]], CLAM, "have 2 µm per pixel"),
    ],
)
def test_invalid_coordinates_fail_slide(slide_path, write_coords, coords, attributes, message, tmp_path):
    coords_path = write_coords(tmp_path / "given.h5", coords, **attributes)
    (row,) = extract_patches(
        slide_path, tmp_path / "out", coords=coords_path, patch_mpp=0.5, normalize=False
    ).rows
    assert row.status == "failed"
    assert message in row.reason
    assert not list((tmp_path / "out").glob("case*"))


def test_legacy_clam_files_above_level_0_need_a_downsample(slide_path, pixels, read_patch_file, tmp_path):
    for level in 0, 1:
        with h5py.File(tmp_path / f"{level}.h5", "w") as file:
            file["coords"] = [[8, 16]]
            file.create_dataset("imgs", (1, 40, 40, 3), np.uint8).attrs["patch_level"] = level
    extract_patches(slide_path, tmp_path / "a.h5", coords=tmp_path / "0.h5", normalize=False)
    assert np.array_equal(read_patch_file(tmp_path / "a.h5")[1], crop_patches(pixels, [(8, 16)], 40))
    assert (
        "level 1" in extract_patches(slide_path, tmp_path / "b.h5", coords=tmp_path / "1.h5").rows[0].reason
    )


@pytest.mark.parametrize(("level", "downsample", "custom_downsample"), [(0, 1, 2), (1, 4, 1), (1, 4, 2)])
def test_legacy_clam_coordinates_are_scaled_to_level_0(
    slide_path, read_patch_file, level, downsample, custom_downsample, tmp_path
):
    expected, level_dim = np.array([[64, 128], [400, 256]]), np.array([896, 768]) // downsample
    for name, stored_dim in ("same", level_dim), ("larger", level_dim * 2):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["coords"] = expected // (downsample * custom_downsample)
            file.create_dataset("imgs", (2, 32, 32, 3), np.uint8).attrs.update(
                patch_level=level,
                downsample=(downsample, downsample),
                level_dim=stored_dim,
                downsampled_level_dim=stored_dim // custom_downsample,
            )
    extract_patches(slide_path, tmp_path / "a.h5", coords=tmp_path / "same.h5", normalize=False)
    coords, images, _ = read_patch_file(tmp_path / "a.h5")
    assert np.array_equal(coords, expected)
    with openslide.OpenSlide(slide_path) as slide:
        unscaled = read_openslide_patches(slide, expected, level, 32 * custom_downsample)
    assert np.array_equal(images, [Image.fromarray(patch).reduce(custom_downsample) for patch in unscaled])
    (row,) = extract_patches(
        slide_path, tmp_path / "b.h5", coords=tmp_path / "larger.h5", normalize=False
    ).rows
    assert "another size" in row.reason


def test_non_coordinate_files_are_rejected(slide_path, tmp_path):
    (tmp_path / "text.h5").write_text("x,y")
    with h5py.File(tmp_path / "pcam.h5", "w") as file:
        file["x"] = np.zeros((1, 4, 4, 3), np.uint8)
    with h5py.File(tmp_path / "newer.h5", "w") as file:
        file.attrs["isostain_version"] = 3
    for name, message in (
        ("text.h5", "not an HDF5"),
        ("pcam.h5", "it holds x"),
        ("newer.h5", "newer isostain"),
        (".", "no case.1.h5"),
    ):
        assert message in extract_patches(slide_path, tmp_path / "out", coords=tmp_path / name).rows[0].reason


def test_coordinate_file_is_protected_and_invalidates_result_on_change(
    slide_path, read_patch_file, write_coords, tmp_path
):
    coords_path = write_coords(tmp_path / "external/case.1.h5", [[0, 0]], **CLAM)
    with pytest.raises(OutputError, match="never overwritten"):
        extract_patches(slide_path, coords_path.parent, coords=coords_path.parent, overwrite=True)
    for count in 1, 2:
        write_coords(coords_path, [[0, 0]] * count, **CLAM)
        assert (
            extract_patches(slide_path, tmp_path / "out", coords=coords_path.parent, normalize=False).skipped
            == 0
        )
        assert len(read_patch_file(tmp_path / "out/case.1.h5")[1]) == count


def test_sharded_run_resumes_and_reports_statuses(make_slide, pixels, normalizer, read_patch_file, tmp_path):
    make_slide(tmp_path / "in/lab/a.tiff")
    make_slide(tmp_path / "in/blank.tiff", pixels[:, 640:])
    make_slide(tmp_path / "in/no_mpp.tiff", mpp=None)
    for shard in "1/2", "2/2":
        extract_patches(tmp_path / "in", tmp_path / "out", normalizer, shard=shard)
    run = extract_patches(tmp_path / "in", tmp_path / "out", normalizer, size=224, patch_mpp=0.5)
    assert run.skipped == 2
    assert {row.name: row.status for row in run.rows} == {
        "lab/a.tiff": "done",
        "blank.tiff": "blank",
        "no_mpp.tiff": "failed",
    }
    assert "states no pixel size" in run.having("failed")[0].reason
    assert read_patch_file(tmp_path / "out/blank.h5")[1].shape == (0, 224, 224, 3)
    with pytest.raises(OutputError, match="size was 224, is now 256"):
        extract_patches(tmp_path / "in", tmp_path / "out", normalizer, size=256)


def test_keep_unnormalized_writes_original_colors_and_fallback_status(
    make_slide, pixels, read_patch_file, tmp_path
):
    gray = pixels[..., [1, 1, 1]]
    path = make_slide(tmp_path / "a.tiff", gray)
    (row,) = extract_patches(path, tmp_path / "out", min_tissue=0, keep_unnormalized=True).rows
    coords, images, _ = read_patch_file(tmp_path / "out/a.h5")
    with h5py.File(tmp_path / "out/a.h5") as file:
        assert (row.status, row.reason) == ("fallback", file.attrs["status"])
    assert np.array_equal(images, crop_patches(gray, coords, 224))


def test_dask_and_threads_give_the_same_bytes(slide_path, normalizer, tmp_path):
    extract_patches(slide_path, tmp_path / "local", normalizer, size=32, workers=3)
    options = {"processes": False, "n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", protocol="tcp://", set_as_default=False, **options) as client:
        extract_patches(slide_path, tmp_path / "dask", normalizer, size=32, scheduler=client)
    assert (tmp_path / "local/case.1.h5").read_bytes() == (tmp_path / "dask/case.1.h5").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file_format": "zip"}, "format must be one of"),
        ({"file_format": "png", "coords_only": True}, "written as h5"),
        ({"normalize": False, "save_maps": True}, "without normalizing"),
        ({"coords": "missing"}, "there is no"),
        ({"coords": ".", "overlap": 8}, "used as they are"),
        ({"normalizer": StainMap()}, "expected a Normalizer"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(slide_path, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        extract_patches(slide_path, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_real_slide_matches_openslide(data, read_patch_file, tmp_path):
    path = data / "slides/CMU-1-Small-Region.svs"
    extract_patches(path, tmp_path / "a.h5", normalize=False)
    coords, images, _ = read_patch_file(tmp_path / "a.h5")
    assert 35 < len(coords) < 70  # of 140 grid positions
    with openslide.OpenSlide(path) as slide:
        assert np.abs(read_openslide_patches(slide, coords, 0, 224).astype(int) - images).mean() < 0.5
