"""Training of the shipped networks. Only `gather` and `train`, for DCGMM, are public.

`slides` loads a user's images, and `datasets` the public sets. `loop` optimizes and `export` writes ONNX. The
packages `dcgmm`, `tissue` and `nuclei` hold each network's architecture, batches, loss and schedule.
"""

from isostain.network.training.dcgmm.train import train
from isostain.network.training.slides import gather

__all__ = ["gather", "train"]
