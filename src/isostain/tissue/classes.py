"""The pixel classes and stain classes that the screening network predicts."""

from typing import Literal

BACKGROUND, TISSUE, FOLD, PEN, BORDER = PIXEL_CLASSES = range(5)
"""The pixel classes. PEN includes ink; BORDER is a dark surround, a margin, a box or a caption."""
BLUR = 5
"""Out-of-focus tissue. Only a `TissueMask` has this class, since it is detected at full resolution."""

Stain = Literal["H&E", "DAB", "red IHC", "trichrome", "blue", "green", "yellow", "smear", "PAS"]
STAINS: dict[Stain, str] = {
    "H&E": "H&E",
    "DAB": "DAB immunohistochemistry, or hematoxylin alone",
    "red IHC": "immunohistochemistry with a red chromogen",
    "trichrome": "a trichrome",
    "blue": "a blue stain, such as Giemsa",
    "green": "a green stain, such as GMS",
    "yellow": "a yellow or brown stain, such as Sirius red or a silver stain",
    "smear": "a smear, or cytology",
    "PAS": "PAS",
}
"""The stain families that the screening distinguishes, with their descriptions for messages."""

IMAGE_FAULTS = {
    "swapped": "red and blue look swapped, as OpenCV reads them: pass image[..., ::-1]",
    "grey": "it has no color: it looks like grayscale",
    "darkfield": "it is bright on black: it looks like fluorescence",
}
"""The screening classes for images that are not brightfield RGB, with their error messages."""

STAIN_CLASSES = (*STAINS, *IMAGE_FAULTS)
"""The network's stain classes, in output order."""
