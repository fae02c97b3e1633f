"""ONNX Runtime sessions that run on the calling thread."""

import os
from functools import cache, lru_cache
from importlib import resources

import numpy as np
from numpy.typing import NDArray


class Session:
    """An inference session that any thread may call. It starts no threads, so it is safe across `fork`.

    Its memory arena retains the buffers of the largest run, for speed. `frugal=True` disables the arena.
    """

    def __init__(self, weights: bytes, *, frugal: bool = False) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the default sends telemetry over HTTPS
        import onnxruntime  # slow to import

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = not frugal
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._input_names = [node.name for node in self._session.get_inputs()]
        self._output_names = [node.name for node in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, *inputs: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Return all outputs. `inputs` are in the order of the graph's inputs."""
        return self._session.run(self._output_names, dict(zip(self._input_names, inputs, strict=True)))

    def __call__(self, *inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the first output."""
        return self.run(*inputs)[0]


@cache
def load_weights(name: str) -> bytes:
    """Read the ONNX file of a shipped network: "dcgmm", "tissue", "mask", "focus" or "nuclei"."""
    return resources.files("isostain.network").joinpath(f"{name}.onnx").read_bytes()


@lru_cache(maxsize=8)
def get_session(weights: bytes) -> Session:
    """Return the cached session for the contents of an ONNX file."""
    return Session(weights)
