"""3D look-up tables (LUTs) with tetrahedral interpolation, by which every method is applied."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from isostain._shared.kernels import inline_kernel, kernel
from isostain.color.pixels import Floats, Pixels, flatten_pixels, get_full_scale

ColorFunction = Callable[[Floats], Floats]
"""Maps colors to colors, each as a (3, n) array."""
Lut = NDArray[np.float32]
"""Output RGB from 0 to 1, indexed [red, green, blue]. A fourth, unused lane makes a node one SIMD load."""
NodeIndices = NDArray[np.intp]
"""Flat indices of a LUT's nodes."""

DEFAULT_LUT_SIZE = 33  # along each axis
_CHUNK_SIZE = 256  # pixels per pass: the scratch arrays stay in the L1 cache
_NODES_PER_CALL = 8192  # a function's temporary arrays then stay in the L2 cache
_PIXELS_PER_NODE = 64  # with more, finding the nodes in use costs more than computing them all
_ZERO, _ONE = np.float32(0), np.float32(1)


def find_used_nodes(pixels: Pixels | None, size: int) -> NodeIndices:
    """Return the nodes that `pixels` need in a LUT of `size`³ nodes: all of them for None or a large image."""
    if pixels is None or pixels.size >= 3 * _PIXELS_PER_NODE * size**3:
        return np.arange(size**3)
    return _scan_used_nodes(*_make_kernel_arguments(pixels, size), size)


def build_lut(function: ColorFunction, nodes: NodeIndices, size: int) -> Lut:
    """Evaluate `function` at `nodes` of a LUT of `size`³ nodes. The other nodes are uninitialized."""
    lut = np.empty((size**3, 4), np.float32)
    for start in range(0, len(nodes), _NODES_PER_CALL):
        chunk = nodes[start : start + _NODES_PER_CALL]
        mapped = function(_get_node_colors(size).take(chunk, axis=1))
        _store_nodes(lut, chunk, np.ascontiguousarray(mapped, np.float32))
    return lut.reshape(size, size, size, 4)


@cache
def _get_node_colors(size: int) -> Floats:
    levels = np.linspace(0, 1, size, dtype=np.float32)
    return np.stack(np.meshgrid(levels, levels, levels, indexing="ij")).reshape(3, -1)


def apply_lut(lut: Lut, pixels: Pixels, out: Pixels) -> None:
    """Write the mapped `pixels` into `out`, of the same shape and C-contiguous; alpha is copied."""
    direct = out.dtype == _get_kernel_dtype(out.dtype)
    result = out if direct else np.empty(out.shape, _get_kernel_dtype(out.dtype))
    full_scale, rounding = get_full_scale(out.dtype), 0.0 if out.dtype.kind == "f" else 0.5
    scratch = (
        np.zeros(4 * _CHUNK_SIZE, np.uint32),
        np.zeros(4 * _CHUNK_SIZE, np.float32),
        np.empty(4 * _CHUNK_SIZE, np.float32),
    )
    _interpolate_lut(
        *_make_kernel_arguments(pixels, len(lut)), lut, full_scale, rounding, *scratch, result.reshape(-1)
    )
    if not direct:
        out[...] = result


def _get_kernel_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "f" and dtype != np.float64:
        return np.dtype(np.float32)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _make_kernel_arguments(pixels: Pixels, size: int) -> tuple[Pixels, tuple[int, ...], float]:
    """Return the kernel arguments `pixels`, `lanes` and `scale` (LUT cells per unit of pixel value).

    `lanes` encodes the channel count as a tuple's length, a compile-time constant that lets Numba vectorize.
    """
    lanes = (0,) * pixels.shape[-1]
    return (
        flatten_pixels(pixels, _get_kernel_dtype(pixels.dtype)),
        lanes,
        (size - 1) / get_full_scale(pixels.dtype),
    )


@kernel
def _store_nodes(lut: Lut, nodes: NodeIndices, colors: Floats) -> None:
    for i in range(len(nodes)):
        node = nodes[i]
        lut[node, 0], lut[node, 1], lut[node, 2] = colors[0, i], colors[1, i], colors[2, i]
        lut[node, 3] = 0


@inline_kernel
def _locate_cell(value: float, scale: float, size: int) -> tuple[np.float32, np.float32]:
    """Return the index of the LUT cell that contains `value`, and the fractional position within it."""
    position = np.float32(value) * np.float32(scale)
    cell = np.floor(min(max(position, _ZERO), np.float32(size - 2)))
    return cell, position - cell


@kernel
def _scan_used_nodes(pixels: Pixels, lanes: tuple[int, ...], scale: float, size: int) -> NodeIndices:
    step, float_size = len(lanes), np.float32(size)
    cells = np.empty(_CHUNK_SIZE, np.uint32)
    used = np.zeros(8 * (size**3 // 8 + 1), np.uint8)
    for start in range(0, len(pixels), _CHUNK_SIZE * step):
        chunk = pixels[start : start + _CHUNK_SIZE * step]
        count = len(chunk) // step
        for i in range(count):
            red = _locate_cell(chunk[step * i], scale, size)[0]
            green = _locate_cell(chunk[step * i + 1], scale, size)[0]
            blue = _locate_cell(chunk[step * i + 2], scale, size)[0]
            cells[i] = np.int32((red * float_size + green) * float_size + blue)
        for i in range(count):
            used[cells[i]] = 1
    for stride in (1, size, size**2):  # dilate from each cell's first vertex to all eight
        previous, used = used, np.empty(len(used), np.uint8)
        dilated, shifted = used[stride:], previous[stride:]
        for i in range(stride):
            used[i] = previous[i]
        for i in range(len(dilated)):
            dilated[i] = shifted[i] | previous[i]
    nodes, used_count = np.empty(len(used), np.intp), 0
    for word, flags in enumerate(used.view(np.uint64)):
        if flags:
            for node in range(8 * word, 8 * word + 8):
                nodes[used_count] = node
                used_count += used[node]
    return nodes[:used_count]


@intrinsic
def _blend_pair(_context: Any, lut: Any, nodes: Any, weights: Any, lanes: Any, out: Any, pixel: Any) -> Any:
    """Write the weighted sums of four nodes for `pixel` and the next, as 8-wide SIMD, which Numba cannot express."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def get_pointer(argument: int, offset: Any, floats: int = 0) -> Any:
            data = context.make_array(signature.args[argument])(context, builder, args[argument]).data
            address = builder.gep(data, [offset])
            if not floats:
                return address
            return builder.bitcast(address, ir.VectorType(ir.FloatType(), floats).as_pointer())

        def make_index(factor: int, addend: int = 0) -> Any:
            return builder.add(builder.mul(args[5], args[5].type(factor)), args[5].type(addend))

        def load_node(index: int) -> Any:
            offset = builder.zext(builder.load(get_pointer(1, make_index(1, index))), ir.IntType(64))
            return builder.load(get_pointer(0, offset, 4), align=4)

        def shuffle_lanes(first: Any, second: Any, order: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), 8), order))

        pair_weights, total = builder.load(get_pointer(2, make_index(4), 8), align=4), None
        for vertex in range(4):
            pair = shuffle_lanes(
                load_node(vertex * _CHUNK_SIZE), load_node(vertex * _CHUNK_SIZE + 1), list(range(8))
            )
            term = builder.fmul(
                pair,
                shuffle_lanes(pair_weights, pair_weights, [vertex] * 4 + [4 + vertex] * 4),
                flags=["contract"],
            )
            total = term if total is None else builder.fadd(total, term, flags=["contract"])
        if len(lanes) == 3:  # the unused lanes fall on the next pixel, which then overwrites them
            total = shuffle_lanes(total, total, [0, 1, 2, 4, 5, 6, 3, 7])
        builder.store(total, get_pointer(4, make_index(len(lanes)), 8), align=4)

    return types.none(lut, nodes, weights, lanes, out, pixel), generate_ir


@kernel
def _interpolate_lut(
    pixels: Pixels,
    lanes: tuple[int, ...],
    scale: float,
    lut: Lut,
    full_scale: int,
    rounding: float,
    nodes: NDArray[np.uint32],
    weights: Floats,
    blended: Floats,
    out: Pixels,
) -> None:
    # Three short loops in place of one, so that the first and last vectorize across pixels.
    # LUT offsets are computed as floats, which is faster, and exact up to a size of 161.
    step, size = len(lanes), len(lut)
    red_step, green_step, blue_step = np.float32(4 * size * size), np.float32(4 * size), np.float32(4)
    for start in range(0, len(pixels), _CHUNK_SIZE * step):
        chunk, result = pixels[start : start + _CHUNK_SIZE * step], out[start : start + _CHUNK_SIZE * step]
        count = len(chunk) // step
        for i in range(count):
            red, r = _locate_cell(chunk[step * i], scale, size)
            green, g = _locate_cell(chunk[step * i + 1], scale, size)
            blue, b = _locate_cell(chunk[step * i + 2], scale, size)
            high, middle, low = max(max(r, g), b), max(min(r, g), min(max(r, g), b)), min(min(r, g), b)
            first = red * red_step + green * green_step + blue * blue_step
            last = first + (red_step + green_step + blue_step)
            second = first + (red_step if r == high else green_step if g == high else blue_step)
            third = last - (blue_step if b == low else green_step if g == low else red_step)
            nodes[i], nodes[_CHUNK_SIZE + i] = np.int32(first), np.int32(second)
            nodes[2 * _CHUNK_SIZE + i], nodes[3 * _CHUNK_SIZE + i] = np.int32(third), np.int32(last)
            weights[4 * i], weights[4 * i + 1] = _ONE - high, high - middle
            weights[4 * i + 2], weights[4 * i + 3] = middle - low, low
        for i in range(0, count, 2):  # after an odd count, one stale pixel is blended and not used
            _blend_pair(lut, nodes, weights, lanes, blended, i)  # type: ignore[call-arg]
        for i in range(len(chunk)):
            result[i] = min(max(blended[i], _ZERO), _ONE) * np.float32(full_scale) + np.float32(rounding)
        for i in range(3, len(chunk) if step == 4 else 0, 4):  # alpha
            result[i] = chunk[i]
