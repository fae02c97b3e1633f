"""Convert between a PyTorch network and the contents of an ONNX file."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from isostain.errors import requires_extra

with requires_extra("torch"):
    import onnx
    import onnxscript  # noqa: F401  # the exporter would report its absence only after the training
    import torch

_OPSET_VERSION = 18  # the lowest that the exporter writes without a conversion
_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"


def to_onnx(
    network: torch.nn.Module,
    inputs: Mapping[str, tuple[torch.Tensor, Sequence[int]]],
    outputs: Sequence[str],
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """Export `network` as the contents of an ONNX file, and leave it on the CPU in evaluation mode.

    Parameters
    ----------
    network : torch.nn.Module
    inputs : mapping
        For each input's name, an example tensor and its dynamic axes. `torch.export` specializes a length of 1,
        so each dynamic axis must be 2 or longer, in the example and in every intermediate tensor.
    outputs : sequence of str
        The outputs' names.
    metadata : mapping, optional
        The only metadata in the file.
    """
    logger = logging.getLogger(_REGISTRY_LOGGER)
    logger.addFilter(_is_relevant_record)
    try:
        program = torch.onnx.export(
            network.to("cpu", memory_format=torch.contiguous_format).eval(),  # type: ignore[call-overload]
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values()],
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    finally:
        logger.removeFilter(_is_relevant_record)
    assert program is not None
    model = program.model_proto
    _strip_annotations(model.graph)
    onnx.helper.set_model_props(model, dict(metadata or {}))
    return model.SerializeToString()


def _is_relevant_record(record: logging.LogRecord) -> bool:
    return "torchvision is not installed" not in record.getMessage()


def _strip_annotations(graph: onnx.GraphProto) -> None:
    """Remove stack traces, which hold absolute paths, and intermediate shapes, which ONNX Runtime infers."""
    graph.ClearField("value_info")
    for message in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        message.ClearField("metadata_props")
        message.ClearField("doc_string")


def load_weights(network: torch.nn.Module, weights: bytes) -> None:
    """Load the `weights` that `to_onnx` wrote for a network of the same class."""
    stored = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load_from_string(weights).graph.initializer
    }
    network.load_state_dict({name: torch.tensor(stored[name]) for name in network.state_dict()})


def quantize_convolutions(weights: bytes, calibration_inputs: Iterable[np.ndarray]) -> bytes:
    """Quantize the convolutions of an ONNX network to 8 bits, which makes it over twice as fast.

    `calibration_inputs` are values of its only input. They determine the ranges of the activations.
    """
    from onnxruntime import quantization  # slow to import

    model = onnx.load_from_string(weights)
    nodes, input_name = list(model.graph.node), model.graph.input[0].name
    first, *_, last = (index for index, node in enumerate(nodes) if node.op_type == "Conv")
    feeds = ({input_name: values} for values in calibration_inputs)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "quantized.onnx")
        quantization.quantize_static(
            model,
            path,
            SimpleNamespace(get_next=partial(next, feeds, None)),  # a `CalibrationDataReader`
            nodes_to_quantize=[
                node.name
                for node in nodes[first : last + 1]
                if node.op_type in ("Conv", "Relu", "Add", "Resize")
            ],
            per_channel=True,
            reduce_range=True,  # or the sums overflow on x86 processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        return path.read_bytes()
