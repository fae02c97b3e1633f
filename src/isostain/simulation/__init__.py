"""The model of stains, scanners and artifacts behind the phantoms and the training of every network.

Images are arrays of shape (..., 3) in one of three units: optical density; transmittance, which is
`exp(-density)`; and levels from 0 to 255, which are transmittance times the white point.
"""

from isostain.simulation.laboratory import TYPICAL_VARIATION, Laboratory, Variation
from isostain.simulation.random_fields import RandomCanvas
from isostain.simulation.scanner import Degradation

__all__ = ["TYPICAL_VARIATION", "Degradation", "Laboratory", "RandomCanvas", "Variation"]
