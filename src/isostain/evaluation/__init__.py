"""Metrics for normalization and segmentation, and the evaluation protocols of the DCGMM and SCEM papers."""

from isostain.evaluation.cases import Case, find_cases
from isostain.evaluation.color_metrics import (
    clipped_share,
    colour_spread,
    delta_e,
    glass_drift,
    median_colour,
    nmi,
    structure_kept,
    variation,
)
from isostain.evaluation.normalizers import evaluate_normalizers
from isostain.evaluation.nuclei_metrics import aji, auc, dice, mask_beta, match_nuclei, roc_curve
from isostain.evaluation.regions import find_regions
from isostain.evaluation.segmenters import evaluate_segmenters
from isostain.features.encoders import Encoder

__all__ = [
    "Case",
    "Encoder",
    "aji",
    "auc",
    "clipped_share",
    "colour_spread",
    "delta_e",
    "dice",
    "evaluate_normalizers",
    "evaluate_segmenters",
    "find_cases",
    "find_regions",
    "glass_drift",
    "mask_beta",
    "match_nuclei",
    "median_colour",
    "nmi",
    "roc_curve",
    "structure_kept",
    "variation",
]
