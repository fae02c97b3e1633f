"""A preview of the classes that a network predicts."""

import numpy as np
from matplotlib import colormaps

from isostain.color.pixels import Bytes
from isostain.methods.dcgmm.model import Model, Standardization
from isostain.tissue.sampling import Sample

_CLASS_COLORS = [(48, 32, 144), (240, 110, 160), (250, 225, 150)]


def draw_classes(model: Model, sample: Sample) -> Bytes:
    """Draw the patch with the most tissue above its class map, as RGB (2 · size, size, 3).

    The classes are blue, pink and yellow, darkest first. Pixels outside the tissue mask are white.
    """
    index = sample.tissue.sum(axis=(1, 2)).argmax()
    patch = sample.patches[index]
    probabilities = model.predict_probabilities(
        patch[None], Standardization.from_density(sample.density, sample.white)
    )[:, 0]
    palette = np.vstack([_CLASS_COLORS, colormaps["tab20"](np.arange(4, 20), bytes=True)[:, :3]])
    classes = np.rint(np.tensordot(probabilities, palette[: len(probabilities)], (0, 0))).astype(np.uint8)
    classes[~sample.tissue[index]] = 255
    return np.vstack([patch, classes])
