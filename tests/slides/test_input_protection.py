"""No function replaces a file that it reads, even with `overwrite=True`."""

import json
from pathlib import Path

import pytest
import shapely

from isostain import find_tissue, normalize_slide, segment_nuclei, segment_slide
from isostain.errors import OutputError
from isostain.io import open_slide, write_image
from isostain.io.slides.opening import iter_input_files
from isostain.phantom import phantom

RGB = phantom((128, 128)).image


def save_tissue_of_open_slide():
    with open_slide("a.png") as slide:
        find_tissue(slide).save("a.png", overwrite=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: segment_slide("a.png", "a", mpp=0.5, regions="a.geojson", overwrite=True),
        lambda: segment_slide("a.png", "a.png", mpp=0.5, overwrite=True),
        lambda: segment_nuclei("a.png", mpp=0.5, regions="a.geojson").save("a", overwrite=True),
        lambda: segment_nuclei(RGB, mpp=0.5, regions="a.geojson").save("a.geojson", overwrite=True),
        lambda: segment_nuclei("a.png", mpp=0.5).save("a.png", overwrite=True),
        lambda: find_tissue("a.png").save("a.png", overwrite=True),
        save_tissue_of_open_slide,
        lambda: normalize_slide("a.png", "regions.tif", regions="regions.tif", overwrite=True),
    ],
)
def test_inputs_are_never_replaced(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    write_image("a.png", RGB)
    geometry = shapely.geometry.mapping(shapely.box(0, 0, 100, 100))
    for name in ("a.geojson", "regions.tif"):
        Path(name).write_text(json.dumps({"type": "Feature", "geometry": geometry, "properties": {}}))
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OutputError, match="is the input"):
        call()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_data_files_of_vms_and_mrxs_are_inputs(tmp_path):
    (tmp_path / "a.vms").write_text("[Virtual Microscope Specimen]\nImageFile=a.jpg\nMapFile=a_map.jpg\n")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/Slidedat.ini").touch()
    names = {path.name for path in iter_input_files([tmp_path / "a.vms", tmp_path / "b.mrxs", None])}
    assert names == {"a.vms", "a.jpg", "a_map.jpg", "b.mrxs", "Slidedat.ini"}
