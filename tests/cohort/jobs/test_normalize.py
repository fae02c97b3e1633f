import numpy as np
import pytest
import tifffile

from isostain import Normalizer, StainMap
from isostain.cohort import normalize_files
from isostain.errors import InputError, OutputError
from isostain.io import open_slide, read_image, write_image


def read_pixels_and_mpp(path):
    with open_slide(path) as slide:
        return slide.read(0, 0, 0, slide.levels[0].width, slide.levels[0].height), slide.mpp


def test_output_equals_transform_and_preserves_dtype_alpha_and_mpp(lab_images, tmp_path):
    image, normalizer = lab_images["blue"][:128, :128], Normalizer().fit(lab_images["red"])
    images = {
        "a.png": image,
        "c.ome.tif": image,
        "a.tif": image * np.uint16(257),
        "b é.PNG": np.dstack([image, image[..., 0] | 254]),
    }
    for name, pixels in images.items():
        write_image(tmp_path / "in" / name, pixels, mpp=0.25)
    normalize_files(tmp_path / "in", tmp_path / "out", normalizer)
    for name, pixels in images.items():
        expected = normalizer.transform(pixels, mpp=0.25 if name.endswith(".tif") else None)
        np.testing.assert_array_equal(read_image(tmp_path / "out" / name), expected, strict=True)
    assert read_pixels_and_mpp(tmp_path / "out/a.tif")[1] == pytest.approx(0.25)


def test_group_shares_one_map_despite_corrupt_member(make_tiles, tmp_path):
    tiles = make_tiles()
    valid_paths = sorted(tiles.glob("blue/*"))
    (tiles / "blue/broken.png").write_bytes(valid_paths[0].read_bytes()[:200])
    run = normalize_files(tiles, tmp_path / "out", group_by="folder")
    assert [row.name for row in run.having("failed")] == ["blue/broken.png"]
    mapping = Normalizer().mapping(valid_paths)
    for path in valid_paths:
        np.testing.assert_array_equal(
            read_image(tmp_path / "out/blue" / path.name), mapping(read_image(path))
        )


def test_sparse_tissue_in_large_group_is_measured(lab_images, tmp_path):
    for index in range(150):
        tile = lab_images["blue"][:128, :128] if index == 3 else np.full((128, 128, 3), 242, np.uint8)
        write_image(tmp_path / f"in/{index:03}.png", tile)
    normalize_files(tmp_path / "in", tmp_path / "out", group_by="folder")
    change = read_image(tmp_path / "out/003.png") - lab_images["blue"][:128, :128].astype(int)
    assert np.abs(change).mean() > 5


def test_different_template_conflicts_with_manifest_settings(make_tiles, lab_images, tmp_path):
    tiles = make_tiles(1)
    normalizer = Normalizer().fit(lab_images["red"])
    normalize_files(tiles, tmp_path / "out", normalizer)
    normalizer.save(tmp_path / "lab.json")
    assert normalize_files(tiles, tmp_path / "out", Normalizer.load(tmp_path / "lab.json")).skipped == 2
    with pytest.raises(OutputError, match="reference was"):
        normalize_files(tiles, tmp_path / "out", Normalizer().fit(lab_images["faded"]))


def test_saved_map_reproduces_normalized_slide(make_slide, lab_images, tmp_path):
    slide, output_directory = make_slide(tmp_path / "in/case.svs"), tmp_path / "out"
    normalize_files(slide, output_directory, compression="lossless")
    run = normalize_files(slide, output_directory, compression="lossless", save_maps=True)
    assert run.rows[0].outputs == ["case.ome.tif", "case.map.json", "case.cube"]
    pixels, mpp = read_pixels_and_mpp(output_directory / "case.ome.tif")
    np.testing.assert_array_equal(
        pixels, StainMap.load(output_directory / "case.map.json")(lab_images["blue"])
    )
    np.testing.assert_array_equal(pixels, Normalizer().mapping(slide)(lab_images["blue"]))
    assert mpp == 0.5


@pytest.mark.parametrize("source", ["case.svs", "case.png"])
@pytest.mark.parametrize("name", ["x.ome.tif", "x.svs"])
def test_output_suffix_selects_pyramid_format(source, name, make_slide, lab_images, tmp_path):
    make_slide(tmp_path / "case.svs")
    write_image(tmp_path / "case.png", lab_images["blue"])
    assert normalize_files(tmp_path / source, tmp_path / name).having("done")
    with tifffile.TiffFile(tmp_path / name) as tiff:
        assert (tiff.is_ome, tiff.is_svs) == (name == "x.ome.tif", name == "x.svs")


def test_file_format_selects_output_suffixes(make_tiles, make_slide, tmp_path):
    tiles = make_tiles(1)
    make_slide(tiles / "case.svs")
    for name, first, slide in (
        ("webp", "blue/blue_x0.webp", "case.ome.tif"),
        ("svs", "blue/blue_x0.png", "case.svs"),
    ):
        run = normalize_files(tiles, tmp_path / name, file_format=name)
        assert [row.outputs for row in run.having("done")[:2]] == [[first], [slide]]


@pytest.mark.parametrize(
    "options", [{"mpp": -1}, {"compression": "zip"}, {"file_format": "gif"}, {"workers": 0}]
)
def test_invalid_options_are_rejected_before_any_output(options, make_tiles, tmp_path):
    with pytest.raises(InputError):
        normalize_files(make_tiles(1), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
