import numpy as np
import pytest

from isostain.phantom import LABORATORIES, phantom


@pytest.fixture(scope="session")
def stack():
    """The same tissue stained by three laboratories, (3, 128, 160, 3)."""
    labs = ("blue", "red", "faded")
    return np.stack([phantom((128, 160), staining=LABORATORIES[lab], glass=0.3).image for lab in labs])
