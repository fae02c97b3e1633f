import numpy as np
import pytest

from isostain.io import write_image
from isostain.phantom import LABORATORIES, phantom


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """`images/LAB/N.png` at 0.5 µm/px and `masks/LAB/N.png`: the same three sections, stained in three ways."""
    directory = tmp_path_factory.mktemp("cohort")
    for lab in ("blue", "faded", "red"):
        for seed in range(3):
            sample = phantom((192, 192), seed=seed, staining=LABORATORIES[lab])
            write_image(directory / "images" / lab / f"{seed}.png", sample.image)
            write_image(directory / "masks" / lab / f"{seed}.png", sample.labels.astype(np.uint16))
    return directory
