"""The array contract of `Normalizer`, for a look-up table method and the spatial method."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from isostain import FallbackWarning, IsostainError, Normalizer
from isostain.io import write_image
from isostain.methods import METHODS
from isostain.phantom import LABORATORIES, phantom

TEMPLATE = phantom((256, 256), seed=1).image
SOURCE = phantom((300, 340), seed=2, staining=LABORATORIES["blue"]).image
RED_SOURCE = phantom((300, 340), seed=3, staining=LABORATORIES["red"]).image
NORMALIZERS = {name: Normalizer(name).fit(TEMPLATE) for name in METHODS}


@pytest.fixture(params=["dcgmm", "dcgmm-spatial"])
def normalizer(request):
    return NORMALIZERS[request.param]


def convert_dtype(image, dtype):
    return (image * (257.0 if np.dtype(dtype).kind == "u" else 1 / 255)).astype(dtype)


@pytest.mark.parametrize("dtype", ["u2", ">u2", "f2", "f4", "f8"])
def test_output_is_independent_of_dtype(normalizer, dtype):
    out = normalizer.transform(convert_dtype(SOURCE, dtype))
    assert out.dtype == dtype
    levels = out.astype(float) * (255 if out.dtype.kind == "f" else 1 / 257)
    assert np.abs(levels - normalizer.transform(SOURCE)).max() < (1 if dtype == "f2" else 0.51)


def test_uint16_precision_is_preserved():
    image = convert_dtype(SOURCE, "u2") + np.random.default_rng(0).integers(
        100, size=SOURCE.shape, dtype="u2"
    )
    assert np.abs(Normalizer().fit(image).transform(image).astype(int) - image).max() <= 1


def test_alpha_is_preserved_and_transparent_pixels_are_not_measured(normalizer):
    alpha = np.full((300, 340, 1), 255, np.uint8)
    np.testing.assert_array_equal(
        normalizer.transform(np.dstack([SOURCE, alpha])), np.dstack([normalizer.transform(SOURCE), alpha])
    )
    alpha[:, 192:] = 0
    expected, actual = (
        normalizer.transform(np.dstack([np.hstack([SOURCE[:, :192], hidden[:, 192:]]), alpha]))
        for hidden in (SOURCE, RED_SOURCE)
    )
    np.testing.assert_array_equal(expected[..., 3:], alpha)
    assert np.abs(expected[:, :170].astype(int) - actual[:, :170]).mean() < 0.5


def test_output_is_independent_of_memory_layout(normalizer):
    expected = normalizer.transform(SOURCE)
    for image in (np.asfortranarray(SOURCE), np.repeat(SOURCE, 2, axis=1)[:, ::2], Image.fromarray(SOURCE)):
        np.testing.assert_array_equal(normalizer.transform(image), expected)
    channels_first = normalizer.transform(SOURCE.transpose(2, 0, 1), channel_axis=0)
    np.testing.assert_array_equal(channels_first, expected.transpose(2, 0, 1))


def test_batch_images_are_measured_independently(normalizer):
    batch = np.stack([SOURCE, RED_SOURCE, SOURCE[..., ::-1]])
    with pytest.warns(FallbackWarning, match="image 2 of the batch") as caught:
        out = normalizer.transform(batch.transpose(0, 3, 1, 2), channel_axis=1).transpose(0, 2, 3, 1)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(
        out, [normalizer.transform(SOURCE), normalizer.transform(RED_SOURCE), batch[2]]
    )


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (SOURCE.transpose(2, 0, 1), "channel_axis=0"),
        (SOURCE.transpose(2, 0, 1)[None], "channel_axis=1"),
        (SOURCE.astype(np.float32), "0 to 1.*divide by 255"),
        (SOURCE / 127 - 1, "0 to 1"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (SOURCE[..., 0], "grayscale"),
        (SOURCE[..., :1], "grayscale"),
        (Image.fromarray(SOURCE).convert("LA"), "grayscale"),
        (SOURCE[:0], "empty"),
        (SOURCE.astype(np.int64), "int64"),
        (None, "expected an image"),
        ([SOURCE, TEMPLATE], "differ in size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_array_error_names_cause(image, cause):
    with pytest.raises(IsostainError, match=cause):
        NORMALIZERS["dcgmm"].transform(image)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mpp": 0}, "mpp"), ({"mpp": np.nan}, "mpp"), ({"mask": np.ones((9, 90))}, "does not fit")],
)
def test_invalid_option_error_names_cause(options, cause):
    with pytest.raises(IsostainError, match=cause):
        NORMALIZERS["dcgmm"].transform(SOURCE, **options)


def test_mask_of_any_resolution_restricts_measurement():
    normalizer, joined = NORMALIZERS["dcgmm"], np.hstack([SOURCE, RED_SOURCE])
    left = np.tile(np.arange(680) < 340, (300, 1))
    for mask in (left, left[::10, ::10]):
        out = normalizer.transform(joined, mask=mask)[:, :340]
        assert np.abs(out.astype(int) - normalizer.transform(SOURCE)).mean() < 1.5


def test_pooled_tiles_match_whole_image():
    normalizer = NORMALIZERS["dcgmm"]
    tiles = [SOURCE[y : y + 150, x : x + 170] for y in (0, 150) for x in (0, 170)]
    assert np.abs(normalizer.mapping(tiles)(SOURCE).astype(int) - normalizer.transform(SOURCE)).mean() < 2


def test_pooled_reference_lies_between_templates(tmp_path):
    pale, dark = (phantom((256, 256), staining=LABORATORIES[name]).image for name in ("faded", "dark"))
    for name, image in {"pale": pale, "dark": dark, "blank": np.full_like(pale, 245)}.items():
        write_image(tmp_path / f"{name}.png", image)
    low, pooled, high = (
        Normalizer().fit(templates).transform(SOURCE).mean() for templates in (dark, tmp_path, pale)
    )
    assert low + 15 < pooled < high - 15


@pytest.mark.parametrize("mpp", [0.125, 0.25, 1])
def test_mapping_is_nearly_invariant_to_mpp(mpp):
    size = round(192 / mpp)
    mapping = NORMALIZERS["dcgmm"].mapping(
        phantom((size, size), mpp=mpp, staining=LABORATORIES["red"]).image, mpp=mpp
    )
    default_scale_image = phantom((384, 384), staining=LABORATORIES["red"]).image
    assert (
        np.abs(
            mapping(default_scale_image).astype(int) - NORMALIZERS["dcgmm"].transform(default_scale_image)
        ).mean()
        < 6
    )


@pytest.mark.filterwarnings("ignore::isostain.FallbackWarning")
@pytest.mark.parametrize("method", METHODS)
@given(
    height=st.integers(1, 140),
    width=st.integers(1, 140),
    dtype=st.sampled_from(["u1", "u2", "f4"]),
    noise=st.sampled_from([0, 10, 200]),
    tint=st.tuples(*[st.integers(-60, 60)] * 3),
)
def test_transform_preserves_shape_dtype_and_range(method, height, width, dtype, noise, tint):
    levels = SOURCE[:height, :width] + np.random.default_rng(0).normal(tint, noise, (height, width, 3))
    image = (
        levels.clip(0, 255).astype(np.uint8) if dtype == "u1" else convert_dtype(levels.clip(0, 255), dtype)
    )
    before = image.copy()
    out = NORMALIZERS[method].transform(image)
    assert (out.shape, out.dtype) == (image.shape, image.dtype)
    assert dtype != "f4" or 0 <= out.min() <= out.max() <= 1
    np.testing.assert_array_equal(image, before)


@pytest.mark.parametrize("method", METHODS)
@given(top=st.integers(0, 60), left=st.integers(0, 70), size=st.integers(1, 90))
def test_tile_with_margin_matches_whole_image(method, top, left, size):
    mapping = pickle.loads(pickle.dumps(NORMALIZERS[method].mapping(SOURCE)))
    top, left, margin = top * mapping.alignment, left * mapping.alignment, mapping.margin
    top_margin, left_margin = min(top, margin), min(left, margin)
    tile = mapping(SOURCE[top - top_margin : top + size + margin, left - left_margin : left + size + margin])
    whole = NORMALIZERS[method].transform(SOURCE)[top : top + size, left : left + size]
    assert np.abs(
        tile[top_margin : top_margin + size, left_margin : left_margin + size].astype(int) - whole
    ).max() <= bool(margin)
