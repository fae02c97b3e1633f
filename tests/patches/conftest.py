import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from isostain import Normalizer
from isostain.phantom import LABORATORIES, phantom


@pytest.fixture(scope="session")
def pixels():
    """Tissue, with background from x = 640 on."""
    image = np.pad(
        phantom((384, 448), staining=LABORATORIES["blue"], glass=0).image,
        ((0, 384), (0, 448), (0, 0)),
        "reflect",
    )
    image[:, 640:] = LABORATORIES["blue"].white
    image.flags.writeable = False
    return image


@pytest.fixture(scope="session")
def make_slide(pixels):
    """Writes a lossless pyramid, which OpenSlide can read too."""

    def write_slide(path, image=pixels, mpp=0.5, tile=128):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tifffile.TiffWriter(path) as tiff:
            for downsample in (1, 4):
                resolution_options = (
                    {"resolution": (1e4 / mpp / downsample,) * 2, "resolutionunit": "centimeter"}
                    if mpp
                    else {}
                )
                level = np.asarray(Image.fromarray(image).reduce(downsample))
                tiff.write(
                    level,
                    tile=(tile, tile),
                    subfiletype=int(downsample > 1),
                    metadata=None,
                    **resolution_options,
                )
        return path

    return write_slide


@pytest.fixture(scope="session")
def slide_path(make_slide, tmp_path_factory):
    return make_slide(tmp_path_factory.mktemp("slides") / "case.1.tiff")


@pytest.fixture(scope="session")
def normalizer():
    """A normalizer that does not depend on the bundled networks' stain detection."""
    return Normalizer("reinhard", assume_stain="H&E")


@pytest.fixture(scope="session")
def read_patch_file():
    """Reads an HDF5 file's `coords`, its `imgs` or None, and the attributes of `coords`."""

    def read_file(path):
        with h5py.File(path) as file:
            return file["coords"][:], file["imgs"][:] if "imgs" in file else None, dict(file["coords"].attrs)

    return read_file


@pytest.fixture(scope="session")
def write_coords():
    def write_file(path, coords, **attributes):
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.create_dataset("coords", data=coords).attrs.update(attributes)
        return path

    return write_file
