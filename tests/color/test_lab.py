import numpy as np
from skimage.color import deltaE_ciede2000

from isostain.color.lab import ciede2000


def test_ciede2000_matches_scikit_image():
    lab1, lab2 = np.random.default_rng(0).uniform((0, -100, -100), 100, (2, 20_000, 3))
    lab1[:100, 1:] = lab2[50:150, 1:] = 0  # grays have no hue
    lab2[1000:10_000] = lab1[1000:10_000] + lab2[1000:10_000] / 30
    np.testing.assert_allclose(ciede2000(lab1.T, lab2.T), deltaE_ciede2000(lab1, lab2), atol=1e-6)
