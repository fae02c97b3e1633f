import numpy as np
import onnx

from isostain.network.session import Session
from isostain.network.training.export import quantize_convolutions

# Written as text, because an export from PyTorch is slow.
MODEL_TEXT = """
<ir_version: 10, opset_import: ["": 18]>
network (float[1, 1, 8, 8] x) => (float[1, 1, 8, 8] y) <float[1, 1, 1, 1] a = {2}, float[1, 1, 1, 1] b = {-3}> {
    [first] hidden = Conv(x, a)
    [second] y = Conv(hidden, b)
}
"""


def test_quantized_network_approximates_original():
    inputs = np.random.default_rng(0).random((4, 1, 1, 8, 8), np.float32)
    weights = quantize_convolutions(onnx.parser.parse_model(MODEL_TEXT).SerializeToString(), inputs)
    assert b"QuantizeLinear" in weights
    np.testing.assert_allclose(Session(weights)(inputs[0]), -6 * inputs[0], atol=0.1)
