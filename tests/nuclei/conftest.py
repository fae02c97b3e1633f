import numpy as np
import pytest
import tifffile

from isostain.phantom import phantom


@pytest.fixture(scope="session")
def synthetic():
    return phantom((256, 320), seed=1)


@pytest.fixture(scope="session")
def dice():
    return lambda predicted, truth: 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())


@pytest.fixture(scope="session")
def write_slide():
    """A function that writes a lossless pyramid, with one block-averaged level per element of `downsamples`."""

    def write_pyramid(path, image, mpp, downsamples=(1,)):
        with tifffile.TiffWriter(path) as tiff:
            for downsample in downsamples:
                height, width = image.shape[0] // downsample, image.shape[1] // downsample
                blocks = image[: height * downsample, : width * downsample].reshape(
                    height, downsample, width, downsample, 3
                )
                tiff.write(
                    blocks.mean(axis=(1, 3)).round().astype(np.uint8),
                    tile=(256, 256),
                    photometric="rgb",
                    subfiletype=int(downsample > 1),
                    description=f"Aperio Image Library\n|MPP = {mpp}" if mpp else "",
                    metadata=None,
                )
        return path

    return write_pyramid


@pytest.fixture
def force_tiling(monkeypatch):
    """A function that forces tiling, even of small images."""

    def patch_tile_limits():
        monkeypatch.setattr("isostain.nuclei.tiling.MAX_UNTILED_PIXELS", 0)
        monkeypatch.setattr("isostain.nuclei.tiling.MAX_TILE_SIZE", 192)

    return patch_tile_limits
