import numpy as np
import pytest
from scipy import ndimage


@pytest.fixture(scope="session")
def sample_potts():
    """A function that samples a Potts label image, independently of the sampler under test."""

    def sample_labels(class_count, neighbor_count, beta, size=96):
        rng = np.random.default_rng(0)
        footprint = ndimage.generate_binary_structure(2, neighbor_count // 4).astype(float)
        footprint[1, 1] = 0
        labels = rng.integers(class_count, size=(size, size))
        for _ in range(100):
            for y, x in np.ndindex(2, 2):
                one_hot = 1.0 * (labels == np.arange(class_count)[:, None, None])
                counts = ndimage.correlate(one_hot, footprint[None], mode="constant")[:, y::2, x::2]
                labels[y::2, x::2] = (beta * counts + rng.gumbel(size=counts.shape)).argmax(axis=0)
        return labels

    return sample_labels
