"""Map tensors on their own device, with the same look-up table interpolation as `isostain.color.lut`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import embedding

from isostain.color.pixels import Pixels, as_pixels, check_float_range, get_full_scale
from isostain.maps.stain_map import PixelMap
from isostain.tissue.sampling.sources import ArraySource, Indices, SourceLike

_MAX_CHUNK_PIXELS = 2**21  # each needs about 150 bytes of temporary memory


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu"


def map_tensor(
    find_maps: Callable[[list[SourceLike]], list[PixelMap]], tensor: torch.Tensor, channel_axis: int
) -> torch.Tensor:
    """Map each image of `tensor` by the map that `find_maps` returns for it."""
    full_scale = _validate_tensor(tensor, channel_axis)
    pixels = tensor.movedim(channel_axis, -1)
    images = pixels.reshape(-1, *pixels.shape[-3:])
    if images.is_floating_point():
        images = _clip_overshoot(images)
    maps = find_maps(
        [ArraySource((len(image), image.shape[1]), partial(_gather_pixels, image)) for image in images]
    )
    out = images.clone(memory_format=torch.contiguous_format)
    colors = out.flatten(1, 2)[..., :3]
    images_per_chunk = max(1, _MAX_CHUNK_PIXELS // colors.shape[1])
    luts = [mapping.as_stain_map().table if mapping.status.measured else None for mapping in maps]
    placeholder_lut = next((lut for lut in luts if lut is not None), np.zeros((2, 2, 2, 3), np.float32))
    lut_size = len(placeholder_lut)
    for start in range(0, len(maps), images_per_chunk):
        chunk = slice(start, start + images_per_chunk)
        chunk_luts = [placeholder_lut if lut is None else lut for lut in luts[chunk]]
        nodes = torch.from_numpy(np.stack(chunk_luts)).to(tensor.device).reshape(-1, 3)
        node_offset = torch.arange(len(chunk_luts), device=tensor.device)[:, None] * lut_size**3
        for color_chunk in colors[chunk].split(_MAX_CHUNK_PIXELS, dim=1):
            color_chunk.copy_(
                interpolate_lut(nodes, lut_size, color_chunk.unbind(-1), full_scale, node_offset)
            )
    for index, mapping in enumerate(maps):
        if not mapping.status.measured:  # restore the input exactly, without interpolation error
            out[index] = images[index]
    return out.reshape(pixels.shape).movedim(-1, channel_axis).contiguous()


def _validate_tensor(tensor: torch.Tensor, channel_axis: int) -> float:
    """Validate the shape and dtype with placeholder arrays, and return the dtype's full-scale value."""
    as_pixels(np.broadcast_to(np.uint8(0), tensor.shape), channel_axis, batch=True)
    return get_full_scale(as_pixels(tensor.new_zeros(1, 1, 3, device="cpu").numpy()).dtype)


def _clip_overshoot(images: torch.Tensor) -> torch.Tensor:
    """Validate and clip floats (n, height, width, channels) as `as_pixels` does, reading 4 statistics per image."""
    axes = (1, 2, 3)
    clipped = images.clamp(0, 1)
    excess = (images - clipped).float()
    statistics = [images.amin(axes), images.amax(axes), (-excess).relu().mean(axes), excess.relu().mean(axes)]
    for row in torch.stack(statistics, dim=1).cpu().tolist():
        check_float_range(*row)
    return clipped


def _gather_pixels(image: torch.Tensor, rows: Indices, columns: Indices) -> Pixels:
    """Copy the pixels at (`rows`, `columns`) to the host."""
    if image.dtype == torch.uint16:  # few PyTorch operations support uint16
        return _gather_pixels(image.view(torch.int16), rows, columns).view(np.uint16)
    y, x = (torch.tensor(indices, device=image.device) for indices in (rows[:, :, None], columns[:, None, :]))
    return image[y, x].contiguous().cpu().numpy()


def interpolate_lut(
    lut: torch.Tensor,
    lut_size: int,
    planes: Sequence[torch.Tensor],
    full_scale: float,
    node_offset: torch.Tensor | int = 0,
) -> torch.Tensor:
    """Look up the red, green and blue `planes` (...) by tetrahedral interpolation.

    `lut` is (nodes, 3), and each pixel uses the `lut_size`³ nodes from `node_offset`. Returns floats (..., 3) from
    0 to `full_scale`, ready to cast to the planes' dtype. Nothing branches on a shape or value, so it is exportable.
    """
    positions = [plane.float() * ((lut_size - 1) / full_scale) for plane in planes]
    red, green, blue = cells = [position.long().clamp(0, lut_size - 2) for position in positions]
    r, g, b = (position - cell for position, cell in zip(positions, cells, strict=True))
    # A tetrahedron's edges lead from a cell's first corner along the axes, in the order of their fractions.
    # Ties are broken one way throughout: `maximum` would split their gradient between the axes.
    red_first, green_first = (r >= g) & (r >= b), g >= b
    blue_last, green_last = (b <= r) & (b <= g), g <= r
    max_fraction = torch.where(red_first, r, torch.where(green_first, g, b))
    min_fraction = torch.where(blue_last, b, torch.where(green_last, g, r))
    middle_fraction = r + g + b - max_fraction - min_fraction
    first_node = node_offset + (red * lut_size + green) * lut_size + blue
    last_node = first_node + (lut_size**2 + lut_size + 1)
    second_node = first_node + torch.where(red_first, lut_size**2, torch.where(green_first, lut_size, 1))
    third_node = last_node - torch.where(blue_last, 1, torch.where(green_last, lut_size, lut_size**2))
    out = corner = embedding(first_node, lut)
    for node, fraction in (
        (second_node, max_fraction),
        (third_node, middle_fraction),
        (last_node, min_fraction),
    ):
        previous_corner, corner = corner, embedding(node, lut)
        out = out + fraction.unsqueeze(-1) * (corner - previous_corner)
    return out.clamp(0, 1) if full_scale == 1 else out.clamp(0, 1) * full_scale + 0.5
