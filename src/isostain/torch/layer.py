"""A measured map as a layer of a deployed model."""

import numpy as np
import torch

from isostain.errors import InputError
from isostain.maps.stain_map import PixelMap
from isostain.torch.device import interpolate_lut


class StainMapLayer(torch.nn.Module):
    """One measured map, in plain tensor operations that `torch.export`, `torch.compile` and ONNX accept.

    Its output has the input's shape and dtype, and gradients pass through it. Values are uint8, uint16, or
    float from 0 to 1. Floats outside that range are clipped, since a graph cannot raise an error for them.

    Parameters
    ----------
    mapping : StainMap
        From `Normalizer.mapping` or `StainMap.load`. Its look-up table becomes the buffer `lut`.
    channel_axis : int
        The axis of the 3 or 4 channels. By default, images are (..., channels, height, width).

    Raises
    ------
    InputError
        If `mapping` is not a map, or has no look-up table, as for `dcgmm-spatial`.

    Examples
    --------
    >>> from isostain import Normalizer
    >>> from isostain.phantom import phantom
    >>> layer = StainMapLayer(Normalizer().mapping(phantom().image))
    >>> model = torch.nn.Sequential(layer, torch.nn.Conv2d(3, 8, 3))
    >>> dynamic_axes = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    >>> program = torch.export.export(model, (torch.rand(2, 3, 64, 64),), dynamic_shapes=[dynamic_axes])
    >>> program.module()(torch.rand(1, 3, 32, 48)).shape
    torch.Size([1, 8, 30, 46])
    """

    table: torch.Tensor

    def __init__(self, mapping: PixelMap, *, channel_axis: int = -3) -> None:
        super().__init__()
        if not isinstance(mapping, PixelMap):
            raise InputError(
                f"expected a StainMap, as from normalizer.mapping(slide); got {type(mapping).__name__}"
            )
        lut = mapping.as_stain_map().table
        mapping.status.warn_if_fallback("the map's slide")
        self.channel_axis, self.lut_size = channel_axis, len(lut)
        self.register_buffer("table", torch.from_numpy(np.array(lut).reshape(-1, 3)))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.is_floating_point():
            images = images.clamp(0, 1)
        planes = images.unbind(self.channel_axis)
        if len(planes) not in (3, 4):
            raise InputError(
                f"expected 3 or 4 channels on axis {self.channel_axis}, got shape {list(images.shape)}"
            )
        if not (images.is_floating_point() or images.dtype in (torch.uint8, torch.uint16)):
            raise InputError(f"expected uint8, uint16 or float pixels, got {images.dtype}")
        full_scale = 1 if images.is_floating_point() else 255 if images.dtype == torch.uint8 else 65535
        colors = interpolate_lut(self.table.float(), self.lut_size, planes[:3], full_scale).to(images.dtype)
        return torch.stack([*colors.unbind(-1), *planes[3:]], self.channel_axis)
