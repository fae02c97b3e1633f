import pytest
from typer.testing import CliRunner

from isostain import FallbackWarning
from isostain.cli import app
from isostain.errors import InputError
from isostain.io import write_image
from isostain.network.training import gather
from isostain.phantom import LABORATORIES, phantom

IMAGES = [
    phantom((256, 256), seed=seed, staining=staining).image[:96, :96]
    for seed, staining in enumerate(LABORATORIES.values())
]


def test_tiles_are_grouped_into_slides_by_directory_or_pattern(tmp_path):
    for name, image in zip(["a/x_1", "a/y_1", "b/x_2", "b/z_1", "b/z_2"], IMAGES, strict=True):
        write_image(tmp_path / f"{name}.png", image)
    for group_by, sizes in (("folder", [2, 3]), (r"(\w)_\d\.png", [1, 2, 2]), (None, [1] * 5)):
        assert sorted(len(slide.regions) for slide in gather(tmp_path, group_by=group_by)) == sizes


@pytest.mark.parametrize("name", ["tile.tif", "."], ids=["file", "directory"])
def test_mpp_that_contradicts_metadata_requires_force_mpp(tmp_path, name):
    write_image(tmp_path / "tile.tif", IMAGES[0], mpp=0.5)
    with pytest.raises(InputError, match="force_mpp"):
        gather(tmp_path / name, mpp=0.25)
    for options, expected_mpp in (({}, 0.5), ({"mpp": 0.25, "force_mpp": True}, 0.25)):
        (slide,) = gather(tmp_path / name, **options)
        assert slide.regions[0].mpp == pytest.approx(expected_mpp)


def test_corrupt_file_in_directory_is_skipped_when_mpp_is_given(tmp_path):
    write_image(tmp_path / "tile.png", IMAGES[0])
    (tmp_path / "corrupt.tif").write_bytes(b"II*")
    with pytest.warns(FallbackWarning, match="corrupt.tif"):
        assert len(gather(tmp_path, mpp=0.25)) == 1


def test_train_command_passes_force_mpp(tmp_path):
    write_image(tmp_path / "tile.tif", IMAGES[0], mpp=0.5)
    arguments = ["train", str(tmp_path / "tile.tif"), "-o", str(tmp_path / "lab.onnx"), "--mpp", "0.25"]
    arguments += ["--workers", "1", "--device", "invalid"]  # fails after `gather`, before the slow export
    assert "--force-mpp" in str(CliRunner().invoke(app, arguments).exception)
    assert "cannot train on device" in str(CliRunner().invoke(app, [*arguments, "--force-mpp"]).exception)
