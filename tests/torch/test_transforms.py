import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from isostain import FallbackWarning, Normalizer
from isostain.errors import InputError
from isostain.phantom import phantom
from isostain.torch import NormalizeStain, RandomStaining, StainJitter, device

FULL_SCALES = {torch.uint8: 255, torch.uint16: 65535} | dict.fromkeys(
    [torch.float16, torch.bfloat16, torch.float32, torch.float64], 1
)


def to_tensor(pixels, dtype=torch.uint8):
    return (torch.from_numpy(pixels).movedim(-1, -3).double() * FULL_SCALES[dtype] / 255).to(dtype)


def to_8_bit_scale(image):
    return image.double() * 255 / FULL_SCALES[image.dtype]


@pytest.fixture(params=["host", "device"])
def host_or_device(request, monkeypatch):
    """Run the test on both code paths. The device path also works on CPU tensors."""
    monkeypatch.setattr(device, "is_on_host", lambda _: request.param == "host")


@pytest.fixture(params=["normalize", "jitter", "cohort"])
def transform(request, stack):
    factories = {"normalize": NormalizeStain, "jitter": lambda: StainJitter(seed=0)}
    return factories.get(request.param, lambda: RandomStaining(stack, seed=0))()


@pytest.mark.usefixtures("host_or_device")
@pytest.mark.parametrize("dtype", FULL_SCALES)
def test_tensors_match_the_normalizer(stack, dtype):
    batch = to_tensor(stack, dtype)
    before, out = batch.clone(), NormalizeStain()(batch)
    assert (out.dtype, out.shape, out.device) == (dtype, batch.shape, batch.device)
    assert torch.equal(batch, before)
    error = (to_8_bit_scale(out) - to_tensor(Normalizer().transform(stack))).abs()
    assert error.mean() < (1 if dtype == torch.bfloat16 else 0.3)
    assert dtype == torch.bfloat16 or error.max() <= 1


def test_device_path_matches_kernel_on_random_colors(stack, monkeypatch):
    mapping = Normalizer().mapping(stack[0])
    colors = np.random.default_rng(0).random((2, 3, 50, 60, 4), np.float32)
    colors[0, 0, :2] = np.arange(2)[:, None, None]
    monkeypatch.setattr(device, "is_on_host", lambda _: False)
    monkeypatch.setattr(device, "_MAX_CHUNK_PIXELS", 1000)
    out = NormalizeStain(mapping)(torch.from_numpy(colors).movedim(-1, -3))
    np.testing.assert_allclose(out.movedim(-3, -1), mapping(colors), atol=1e-5)


def test_only_sampled_pixels_are_copied_to_host(stack, monkeypatch):
    image, copied_sizes, cpu = to_tensor(np.tile(stack[0], (12, 10, 1))), [], torch.Tensor.cpu
    expected = NormalizeStain()(image)
    monkeypatch.setattr(device, "is_on_host", lambda _: False)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda self: copied_sizes.append(self.numel()) or cpu(self))
    assert (to_8_bit_scale(NormalizeStain()(image)) - expected).abs().max() <= 1
    assert 0 < sum(copied_sizes) < image.numel() / 8


@pytest.mark.usefixtures("host_or_device")
def test_all_input_types_give_same_pixels(transform, stack):
    expected = copy.deepcopy(transform)(stack[0])
    assert np.abs(expected - stack[0].astype(int)).mean() > 1
    pil_image, label = copy.deepcopy(transform)(Image.fromarray(stack[0]), "label")
    assert (isinstance(pil_image, Image.Image), label) == (True, "label")
    np.testing.assert_array_equal(pil_image, expected)
    np.testing.assert_array_equal(copy.deepcopy(transform).for_albumentations(stack[0], rows=128), expected)
    assert (
        to_8_bit_scale(copy.deepcopy(transform)(to_tensor(stack[0]))) - to_tensor(expected)
    ).abs().max() <= 1
    transform.channel_axis = 0
    np.testing.assert_array_equal(transform(stack[0].transpose(2, 0, 1)), expected.transpose(2, 0, 1))


def test_batch_equals_sequential_calls(transform, stack):
    transform_copy = copy.deepcopy(transform)
    assert torch.equal(
        transform(to_tensor(stack)), torch.stack([transform_copy(image) for image in to_tensor(stack)])
    )


def test_only_images_of_sample_are_mapped_and_keep_their_class(stack):
    image_class = type("Image", (torch.Tensor,), {})
    normalize, image, mask = NormalizeStain(), to_tensor(stack[0]), to_tensor(stack[1])
    expected = normalize(image)
    for sample, image_key, mask_key in [
        ((image, mask), 0, 1),
        ({"mask": mask, "image": image}, "image", "mask"),
        ({"mask": mask, "tile": image.as_subclass(image_class)}, "tile", "mask"),
    ]:
        out = normalize(sample)
        assert torch.equal(out[image_key], expected)
        assert type(out[image_key]) is type(sample[image_key])
        assert out[mask_key] is mask
    with pytest.raises(InputError, match="keys are"):
        normalize({"tile": image})


@pytest.mark.usefixtures("host_or_device")
def test_unmeasurable_images_are_returned_unchanged(stack):
    background, gray = torch.full((3, 64, 64), 0.957), to_tensor(stack[0][..., [1, 1, 1]], torch.float32)
    assert torch.equal(NormalizeStain()(background), background)
    with pytest.warns(FallbackWarning, match="grayscale"):
        assert torch.equal(NormalizeStain()(gray), gray)


@pytest.mark.usefixtures("host_or_device")
@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (torch.full((3, 8, 8), 200.0), "divide by 255"),
        (torch.full((3, 8, 8), -1.0), "from 0 to 1"),
        (torch.full((3, 8, 8), torch.nan), "NaN"),
        (torch.zeros(1, 8, 8), "grayscale"),
        (torch.zeros(8, 8, 3), "channel_axis=2"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "uint8"),
        (torch.zeros(0, 3, 8, 8), "empty"),
    ],
)
def test_invalid_tensors_are_rejected(image, cause):
    with pytest.raises(InputError, match=cause):
        StainJitter()(image)


@pytest.mark.usefixtures("host_or_device")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_bicubic_overshoot_gives_the_result_of_the_clamped_input(transform, stack, dtype):
    batch = (1.4 * to_tensor(stack, torch.float32) - 0.33).clamp(0, 1)
    batch[..., :30, :30] = 0
    resized = torch.nn.functional.interpolate(batch, (112, 140), mode="bicubic").to(dtype)
    assert resized.min() < -0.02 and resized.max() > 1.02
    original, transform_copy = resized.clone(), copy.deepcopy(transform)
    assert torch.equal(transform(resized), transform_copy(resized.clamp(0, 1)))
    assert torch.equal(resized, original)


@pytest.mark.usefixtures("host_or_device")
@pytest.mark.parametrize(("mean", "deviation"), [(0.5, 0.5), (0.45, 0.225)])
def test_standardized_batch_is_rejected(stack, mean, deviation):
    with pytest.raises(InputError, match="standardized"):
        StainJitter()((to_tensor(stack, torch.float32) - mean) / deviation)


def test_compile_breaks_the_graph_and_gives_the_eager_result(transform, stack):
    graphs, transform_copy = [], copy.deepcopy(transform)

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda batch: transform(batch / 255) - 0.5, backend=record_graph)
    for batch in (to_tensor(stack), to_tensor(stack)):
        assert torch.equal(compiled(batch), transform_copy(batch / 255) - 0.5)
    assert len(graphs) == 2
    assert torch.equal(torch.compile(transform, backend="eager")(batch), transform_copy(batch))
    np.testing.assert_array_equal(torch.compile(transform, backend="eager")(stack), transform_copy(stack))


@pytest.mark.parametrize("seed", [None, 0])
def test_distributed_ranks_with_one_seed_draw_differently(stack, seed, monkeypatch):
    def draw_image(jitter):
        torch.manual_seed(0)
        return jitter(stack[0]).tobytes()

    images, pickles = [], []
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        for rank in range(3):
            patch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            images.append(draw_image(StainJitter(seed=seed)))
            pickles.append(pickle.dumps(StainJitter(seed=seed)))
    assert len(set(images)) == 3
    assert images[0] == draw_image(StainJitter(seed=seed))
    assert [draw_image(pickle.loads(data)) for data in pickles] == images  # as in spawned workers


def test_seed_makes_draws_reproducible(stack):
    def draw_images(transform, global_seed):
        torch.manual_seed(global_seed)
        return [transform(stack[0]).tobytes() for _ in range(3)]

    assert len(set(draw_images(StainJitter(seed=1), 0))) == 3
    assert (
        draw_images(StainJitter(seed=1), 0)
        == draw_images(StainJitter(seed=1), 1)
        != draw_images(StainJitter(seed=2), 0)
    )
    assert draw_images(StainJitter(), 0) == draw_images(StainJitter(), 0) != draw_images(StainJitter(), 1)


def test_probability_applies_per_image(stack):
    batch = stack[[0] * 100, :32, :32]
    unchanged = (StainJitter(p=0.3, seed=0)(batch) == batch).all(axis=(1, 2, 3))
    assert 55 < unchanged.sum() < 85


def test_jitter_scales_each_stain_within_range_and_keeps_background():
    truth = phantom((128, 128), glass=0.3, noise=0)
    out = StainJitter(0.5, 0, seed=0)(np.stack([truth.image] * 40))
    concentrations = np.log(np.divide(truth.staining.white, np.maximum(out, 1))) @ np.linalg.pinv(
        truth.vectors
    )
    gains = concentrations.sum(axis=(1, 2)) / truth.concentrations.sum(axis=(0, 1))
    np.testing.assert_allclose([gains.min(axis=0), gains.max(axis=0)], [[1 / 1.5] * 2, [1.5] * 2], rtol=0.1)
    assert abs(np.corrcoef(gains.T)[0, 1]) < 0.4
    assert np.abs(out[:, truth.glass] - truth.image[truth.glass].astype(int)).mean() < 1


def test_random_staining_interpolates_between_cohort_members(stack):
    source, endpoints = (
        stack[2],
        [Normalizer("reinhard").fit(member).transform(stack[2]) for member in stack[:2]],
    )
    with pytest.warns(FallbackWarning, match="image 2 was left out"):
        augment = RandomStaining([*stack[:2], source[..., [1, 1, 1]]], Normalizer("reinhard"), seed=0)
    draws = augment(np.stack([source] * 30))
    assert all(
        any(np.abs(draw - endpoint.astype(int)).max() <= 1 for draw in draws) for endpoint in endpoints
    )
    blues, (low, high) = (
        draws[..., 2].mean(axis=(1, 2)),
        sorted(endpoint[..., 2].mean() for endpoint in endpoints),
    )
    assert low - 1 < blues.min() < blues.max() < high + 1
    assert ((blues > low + 2) & (blues < high - 2)).any()
