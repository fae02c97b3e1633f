import re
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from isostain import FallbackWarning, Normalizer, StainMap
from isostain.errors import InputError
from isostain.io import write_image
from isostain.torch import NormalizeStain, StainJitter, StainMapLayer


@pytest.fixture(scope="module")
def mapping(stack):
    return Normalizer("macenko").mapping(stack[0])


def make_random_colors(shape, dtype):
    """Return random colors, including grays, which lie on the edge shared by all tetrahedra of a cell."""
    values = np.random.default_rng(0).random(shape, np.float32)
    values[0, :, 0] = np.linspace(0, 1, shape[-1])
    return values if dtype == np.float32 else (values * np.iinfo(dtype).max).astype(dtype)


def assert_matches_kernel(mapping, run, shape, dtype):
    images = make_random_colors(shape, dtype)
    out, expected = np.asarray(run(torch.from_numpy(images))), mapping(images, channel_axis=1)
    assert out.dtype == dtype
    np.testing.assert_allclose(out.astype(float), expected, atol=1e-5 if dtype == np.float32 else 1)
    assert abs(np.mean(out.astype(float) - expected)) < 0.01


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("channels", [3, 4])
def test_layer_matches_kernel(mapping, dtype, channels):
    assert_matches_kernel(mapping, StainMapLayer(mapping), (2, channels, 30, 40), dtype)


def test_layer_clips_overshoot(mapping):
    images = torch.from_numpy(make_random_colors((1, 4, 30, 40), np.float32)) * 1.2 - 0.1
    layer = StainMapLayer(mapping)
    assert torch.equal(layer(images), layer(images.clamp(0, 1)))


def test_layer_compiles_without_graph_break(mapping):
    compiled = torch.compile(StainMapLayer(mapping), backend="eager", fullgraph=True)
    assert_matches_kernel(mapping, compiled, (2, 3, 30, 40), np.float32)


def test_documented_export_accepts_dynamic_shapes(stack, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/training-loops.md").read_text(encoding="utf-8")
    (example,) = (
        block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "torch.export" in block
    )
    monkeypatch.chdir(tmp_path)
    write_image("case.tif", stack[0])
    namespace = {}
    exec(example.replace("case.svs", "case.tif"), namespace)
    for shape in [(1, 3, 1, 1), (1, 3, 30, 40), (5, 3, 17, 9)]:
        assert_matches_kernel(
            Normalizer().mapping("case.tif"), namespace["program"].module(), shape, np.float32
        )


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_layer_exports_with_dynamic_shapes(mapping, dtype):
    dynamic_axes = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    example = torch.from_numpy(make_random_colors((2, 3, 8, 9), dtype))
    program = torch.export.export(StainMapLayer(mapping).eval(), (example,), dynamic_shapes=(dynamic_axes,))
    assert_matches_kernel(mapping, program.module(), (3, 3, 30, 40), dtype)
    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model)
    assert_matches_kernel(
        mapping, lambda x: session.run(None, {"images": x.numpy()})[0], (1, 3, 30, 40), dtype
    )


def test_gradient_equals_jacobian_of_map():
    mixing = np.array([[0.5, 0.2, 0], [0, 0.7, 0.1], [0.3, 0, 0.6]], np.float32)
    layer = StainMapLayer(StainMap.from_function(lambda rgb: mixing @ rgb), channel_axis=-1)
    for color in product([0.25, 0.26, 0.27], repeat=3):  # every order of the channels, and every tie
        jacobian = torch.autograd.functional.jacobian(layer, torch.tensor(color))
        np.testing.assert_allclose(jacobian, mixing, atol=1e-4)


def test_fallback_map_warns_and_is_identity():
    with pytest.warns(FallbackWarning, match="pen"):
        layer = StainMapLayer(StainMap(status="it is pen"))
    images = torch.from_numpy(make_random_colors((1, 3, 30, 256), np.uint8))
    assert torch.equal(layer(images), images)


def test_invalid_input_is_rejected(mapping, stack):
    with pytest.raises(InputError, match="got Normalizer"):
        StainMapLayer(Normalizer())
    with pytest.raises(InputError, match="channels on axis -3"):
        StainMapLayer(mapping)(torch.from_numpy(stack))
    with pytest.raises(InputError, match="int64"):
        StainMapLayer(mapping)(torch.zeros(3, 2, 2, dtype=torch.int64))


def test_exporting_transforms_raises(mapping):
    example = (torch.rand(1, 3, 8, 8),)
    for transform in (NormalizeStain(), NormalizeStain(mapping), StainJitter()):
        with pytest.raises(InputError, match="StainMapLayer"):
            torch.export.export(torch.nn.Sequential(transform), example)
