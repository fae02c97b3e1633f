"""A normalizer and a map record the files that they were made from, and never overwrite them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from isostain import Normalizer, StainMap
from isostain.errors import InputError, OutputError
from isostain.io import open_slide, write_image
from isostain.io.files.identity import compute_source_id
from isostain.methods.dcgmm.model import Model
from isostain.phantom import phantom

MODEL_PATH = Path(__file__).parents[1] / "fixtures" / "v2" / "model.onnx"
IMAGE = phantom((256, 256), seed=1).image


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("templates/a.png", IMAGE)
    write_image("templates/b.png", IMAGE[::-1])


@pytest.mark.parametrize("load_model", [str, Model.load])
def test_source_files_include_model_and_templates(tmp_path, load_model):
    normalizer = Normalizer(model=load_model(MODEL_PATH)).fit(["templates", IMAGE])
    expected = (MODEL_PATH, tmp_path / "templates/a.png", tmp_path / "templates/b.png")
    assert normalizer.source_files == pickle.loads(pickle.dumps(normalizer)).source_files == expected
    assert normalizer.fit(IMAGE).source_files == (MODEL_PATH,)
    assert Normalizer().source_files == ()


def test_source_files_are_not_stored(tmp_path):
    normalizer = Normalizer(model=Model.load(MODEL_PATH)).fit("templates/a.png")
    assert (
        normalizer.to_stored_reference().compute_digest()
        == Normalizer(model=Model(MODEL_PATH.read_bytes())).fit(IMAGE).to_stored_reference().compute_digest()
    )
    normalizer.save("lab.json")
    assert Normalizer.load("lab.json").source_files == (tmp_path / "lab.json",)


@pytest.fixture(params=["reference", "map", "cube"])
def save(request):
    """Each `save` method, of an object that was made from the directory `templates`."""
    normalizer = Normalizer("reinhard")
    if request.param == "reference":
        return normalizer.fit("templates").save
    mapping = normalizer.mapping("templates")
    return mapping.save if request.param == "map" else mapping.save_cube


def test_save_replaces_same_format_or_empty_file(save):
    Path("output").touch()
    save("output")
    expected = Path("output").read_bytes()
    Path("output").write_bytes(expected + b"\n")
    save("output")
    assert Path("output").read_bytes() == expected


@pytest.mark.parametrize(
    "content",
    [
        b"II*\0\xff\xfe",
        b'{"type": "FeatureCollection"}',
        b'{"format": "isostain manifest", "version": 1}',
        b'{"format": "isostain reference", "version": 99}',
        b'{"format": "isostain stain map", "version": 99}',
    ],
)
def test_save_requires_overwrite_for_different_format(save, content):
    Path("output").write_bytes(content)
    with pytest.raises(OutputError, match="overwrite=True"):
        save("output")
    assert Path("output").read_bytes() == content
    save("output", overwrite=True)
    assert Path("output").read_bytes() != content


def test_save_never_overwrites_source(save, monkeypatch):
    expected = Path("templates/b.png").read_bytes()
    monkeypatch.chdir("templates")
    with pytest.raises(OutputError, match="never overwritten"):
        save("b.png", overwrite=True)
    assert Path("b.png").read_bytes() == expected


def test_loaded_map_never_overwrites_source():
    Normalizer("reinhard").mapping("templates/a.png").save("a.json")
    with pytest.raises(OutputError, match="never overwritten"):
        StainMap.load("a.json").save("templates/a.png", overwrite=True)


def test_save_overwrites_loaded_reference_but_not_model():
    shutil.copy(MODEL_PATH, "model.onnx")
    normalizer = Normalizer(model="model.onnx").fit(IMAGE)
    with pytest.raises(OutputError, match="never overwritten"):
        normalizer.save("model.onnx", overwrite=True)
    normalizer.save("lab.json")
    Normalizer.load("lab.json").fit("templates").save("lab.json")


@pytest.mark.parametrize("as_slide", [False, True])
def test_check_source_accepts_renamed_file(as_slide):
    shutil.copy("templates/a.png", "patient-name.png")
    with open_slide("patient-name.png") as slide:
        Normalizer("reinhard").mapping(slide if as_slide else "patient-name.png").save("map.json")
    assert "patient-name" not in Path("map.json").read_text()
    mapping = pickle.loads(pickle.dumps(StainMap.load("map.json")))
    mapping.check_source("templates/a.png")
    with pytest.raises(InputError, match=r"another file than templates.b\.png"):
        mapping.check_source("templates/b.png")


@pytest.mark.parametrize("source", [IMAGE, "templates", ["templates/a.png", IMAGE]])
def test_source_id_is_none_unless_source_is_single_file(source):
    Normalizer("reinhard").mapping(source).save("map.json")
    assert json.loads(Path("map.json").read_text())["source_id"] is None
    StainMap.load("map.json").check_source("templates/b.png")


def test_source_id_of_large_file_is_stable():
    Path("slide.svs").write_bytes((np.arange(2**20) % 251).astype(np.uint8).tobytes())
    assert compute_source_id("slide.svs") == "ceb0e53ea318c112d4b89d588a16dd16"


def test_dicom_series_is_single_source(data):
    shutil.copytree(data / "slides" / "dicom-cmu-jpeg", "series")
    files = sorted(Path("series").absolute().glob("*.dcm"))
    assert len(files) > 1
    assert set(Normalizer("reinhard").fit("series").source_files) == set(files)
    mapping = Normalizer("reinhard").mapping("series")
    for path in ["series", *files]:
        mapping.check_source(path)
    with pytest.raises(InputError, match="another file"):
        mapping.check_source(data / "slides" / "dicom-boxes")
