"""Samples and cohorts in the forms that data loaders produce."""

import numpy as np
import pytest
import torch

from isostain import FallbackWarning, IsostainError, Normalizer
from isostain.phantom import LABORATORIES, phantom
from isostain.torch import NormalizeStain, RandomStaining, StainJitter

IMAGE = phantom((128, 128), staining=LABORATORIES["faded"]).image
TENSOR = torch.from_numpy(IMAGE).permute(2, 0, 1)


def test_collated_pair_keeps_labels():
    images, labels = NormalizeStain()(torch.utils.data.default_collate([(TENSOR, 3), (TENSOR, 5)]))
    assert labels.tolist() == [3, 5]
    np.testing.assert_array_equal(images[1].permute(1, 2, 0), Normalizer().transform(IMAGE))


def test_map_of_same_name_in_other_directory_is_not_used():
    transform = NormalizeStain({"lab_a/case": (mapping := Normalizer().mapping(IMAGE))})
    for slide in ("case", "case.svs", "scans/lab_a/case.svs"):
        np.testing.assert_array_equal(transform(IMAGE, slide=slide), mapping(IMAGE))
    with pytest.raises(IsostainError, match="has no maps"):
        transform(IMAGE, slide="lab_b/case.svs")


def test_cohort_tensors_are_channels_first():
    tensor_profile, array_profile = (
        RandomStaining([member]).stainings[0].profile for member in (TENSOR, IMAGE)
    )
    np.testing.assert_array_equal(tensor_profile, array_profile)


def test_jitter_warns_of_too_few_bits():
    with pytest.warns(FallbackWarning, match="fewer bits"):
        np.testing.assert_array_equal(StainJitter()(dim := IMAGE * np.uint16(16)), dim)
