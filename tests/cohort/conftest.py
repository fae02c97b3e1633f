import numpy as np
import pytest
import tifffile

from isostain.io import write_image
from isostain.phantom import LABORATORIES, phantom


@pytest.fixture(scope="session")
def lab_images():
    return {lab: phantom((384, 384), staining=LABORATORIES[lab]).image for lab in ("blue", "red", "faded")}


@pytest.fixture
def make_tiles(lab_images, tmp_path):
    """Return a function that writes `count` tiles from each of two laboratories, into in/blue and in/red."""

    def write_tiles(count=3, size=96):
        rng = np.random.default_rng(0)
        for lab in ("blue", "red"):
            for index in range(count):
                y, x = rng.integers(384 - size, size=2)
                write_image(
                    tmp_path / f"in/{lab}/{lab}_x{index}.png", lab_images[lab][y : y + size, x : x + size]
                )
        return tmp_path / "in"

    return write_tiles


@pytest.fixture
def make_slide(lab_images):
    def write_slide(path, lab="blue"):
        path.parent.mkdir(parents=True, exist_ok=True)
        description = "Aperio Image Library\n384x384|MPP = 0.5"
        tifffile.imwrite(path, lab_images[lab], tile=(128, 128), description=description, metadata=None)
        return path

    return write_slide


@pytest.fixture(scope="session")
def read_contents():
    """Return a function that reads all files in a directory, except the JSONL manifest, which has timestamps."""
    return lambda directory: {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name not in ("normalize-manifest.jsonl", "nuclei-manifest.jsonl")
    }


@pytest.fixture
def tmp_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
