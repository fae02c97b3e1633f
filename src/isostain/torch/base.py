"""Base classes of the transforms: input types, batches, devices and random number generation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten  # as torchvision's own transforms do

from isostain._shared.threads import map_in_threads
from isostain.color.pixels import Pixels, map_images
from isostain.errors import InputError
from isostain.maps.stain_map import BLANK, PixelMap, StainMap
from isostain.patches.stores.fields import select_image_fields
from isostain.tissue.sampling.sources import SourceLike
from isostain.torch import device

Mapper = Callable[[SourceLike, Pixels | None], PixelMap]
"""Returns the map for one image. If the second argument is given, the map need only be valid for those pixels."""


_UNCHANGED = StainMap(status=BLANK)  # the identity; this status emits no warning


class StainTransform(torch.nn.Module):
    """Maps each image independently to a new image of the same type, shape, dtype and device.

    Tensors are (..., 3 or 4, height, width) and arrays (..., height, width, 3 or 4), unless `channel_axis`
    is given. Values are uint8, uint16, or float from 0 to 1; the overshoot of a resize is clipped.
    No gradient passes through. Under `torch.compile`, a call is a graph break.
    """

    def __init__(self, channel_axis: int | None) -> None:
        super().__init__()
        self.channel_axis = channel_axis

    def make_mappers(self, count: int, slide: Any) -> list[Mapper]:
        """Return `count` mappers, created in order so that random draws do not depend on thread scheduling."""
        raise NotImplementedError

    def get_slide(self, sample: dict[str, Any]) -> Any:
        """Return the slide name of a sample, or the names of a batch, if this transform needs them."""
        return None

    def forward(self, *inputs: Any, slide: Any = None) -> Any:
        """Map an image or a batch, or the images of a sample; masks and labels are returned unchanged.

        A sample is several arguments, a tuple or a dict. Its images are the `torchvision.tv_tensors.Image`
        items if there are any; otherwise its first item, a dict's "image", or WebDataset's image keys such as
        "jpg". If maps are selected by slide, `slide` is the slide's name, or one name per image.
        """
        if torch.compiler.is_exporting():  # the graph would hold the example's output as a constant
            raise InputError(
                f"{type(self).__name__} computes outside PyTorch, so it cannot be exported: "
                "use StainMapLayer(normalizer.mapping(slide))"
            )
        return self._map_sample(inputs, slide)

    @torch.compiler.disable(reason="isostain's transforms run in NumPy and Numba; use StainMapLayer")  # type: ignore[untyped-decorator]
    def _map_sample(self, inputs: tuple[Any, ...], slide: Any) -> Any:
        sample = inputs[0] if len(inputs) == 1 else inputs
        if slide is None and isinstance(sample, dict):
            slide = self.get_slide(sample)
        map_image = partial(self._map_image, slide)
        leaves, structure = tree_flatten(sample) if isinstance(sample, tuple | list | dict) else ([], None)
        if structure is not None and any(map(_is_torchvision_image, leaves)):
            return tree_unflatten(
                [map_image(leaf) if _is_torchvision_image(leaf) else leaf for leaf in leaves], structure
            )
        if isinstance(sample, dict):
            return sample | {key: map_image(sample[key]) for key in _find_image_keys(sample)}
        if isinstance(sample, list) and _is_collated(sample):
            return [map_image(sample[0]), *sample[1:]]
        return (map_image(sample[0]), *sample[1:]) if isinstance(sample, tuple) else map_image(sample)

    def for_albumentations(self, image: Pixels, **_: object) -> Pixels:
        """Adapter for `albumentations.Lambda(image=...)`, which passes extra keyword arguments."""
        return self(image)

    def _map_image(self, slide: Any, image: Any) -> Any:
        if isinstance(image, bytes):
            raise InputError(
                'the image is encoded bytes: decode it first, as WebDataset\'s .decode("pil") does'
            )
        if isinstance(image, torch.Tensor):
            return self._map_tensor(slide, image)
        map_on_host = partial(self.map_on_host, slide)
        if isinstance(image, Image.Image):
            return Image.fromarray(map_images(map_on_host, image))
        return map_images(map_on_host, image, -1 if self.channel_axis is None else self.channel_axis)

    def _map_tensor(self, slide: Any, image: torch.Tensor) -> torch.Tensor:
        axis = -3 if self.channel_axis is None else self.channel_axis
        plain_tensor = image.detach().as_subclass(torch.Tensor)
        if plain_tensor.dtype == torch.bfloat16:  # which NumPy lacks
            plain_tensor = plain_tensor.float()
        if device.is_on_host(plain_tensor):
            out = torch.from_numpy(map_images(partial(self.map_on_host, slide), plain_tensor.numpy(), axis))
        else:
            out = device.map_tensor(partial(self._compute_maps, slide), plain_tensor, axis)
        if type(image) is torch.Tensor:
            return out.to(image.dtype)
        wrapped = image.detach().clone()  # preserves the torchvision or MONAI subclass and its metadata
        wrapped.copy_(out)
        return wrapped

    def map_on_host(self, slide: Any, pixels: Pixels) -> Pixels:
        """Map validated pixels (..., height, width, 3 or 4) with PyTorch's thread count (1 in a loader worker)."""
        batch_indices, thread_count = list(np.ndindex(pixels.shape[:-3])), torch.get_num_threads()
        mappers, out = self.make_mappers(len(batch_indices), slide), np.empty(pixels.shape, pixels.dtype)

        def map_image_at(index: int) -> None:
            image = pixels[batch_indices[index]]
            mapping = _warn_if_fallback(mappers[index](image, image))
            mapping.apply_into(
                image, out[batch_indices[index]], thread_count if len(batch_indices) == 1 else 1
            )

        map_in_threads(map_image_at, range(len(batch_indices)), thread_count)
        return out

    def _compute_maps(self, slide: Any, images: list[SourceLike]) -> list[PixelMap]:
        mappers = self.make_mappers(len(images), slide)

        def compute_map(index: int) -> PixelMap:
            return _warn_if_fallback(mappers[index](images[index], None))

        return map_in_threads(compute_map, range(len(images)), torch.get_num_threads())


class RandomStainTransform(StainTransform):
    def __init__(self, p: float, seed: int | None, channel_axis: int | None) -> None:
        super().__init__(channel_axis)
        if not 0 <= p <= 1:
            raise InputError(f"p must be from 0 to 1, got {p}")
        self.p, self.seed = p, seed
        self._rng = np.random.default_rng(seed)
        self._rank = 0
        self._rng_key: tuple[int, tuple[int, ...]] = (0, ())  # the rank, and a worker's seed

    def __getstate__(self) -> dict[str, Any]:
        self._update_rank()  # a spawned worker has no process group to query
        return super().__getstate__()

    def _update_rank(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()

    def draw_mapper(self, rng: np.random.Generator) -> Mapper:
        raise NotImplementedError

    def make_mappers(self, count: int, slide: Any) -> list[Mapper]:
        return [self._draw_next_mapper() for _ in range(count)]

    def _draw_next_mapper(self) -> Mapper:
        rng = self._get_generator()
        return self.draw_mapper(rng) if rng.random() < self.p else lambda *_: _UNCHANGED

    def _get_generator(self) -> np.random.Generator:
        self._update_rank()
        if self.seed is None:
            return _create_generator([int(torch.randint(2**62, (), device="cpu"))], self._rank)
        # Each worker of each epoch gets a copy of the same stream, so mix in the loader's per-worker seed.
        worker = torch.utils.data.get_worker_info()
        worker_seeds = () if worker is None else (worker.seed,)
        key = (self._rank, worker_seeds)
        if key != self._rng_key:
            self._rng, self._rng_key = _create_generator([self.seed, *worker_seeds], self._rank), key
        return self._rng


def _create_generator(seeds: list[int], rank: int) -> np.random.Generator:
    """Distributed ranks often share a seed, so each gets its own stream. Rank 0 draws as a single process does."""
    return np.random.default_rng(np.random.SeedSequence(seeds, spawn_key=(rank,) if rank else ()))


def _find_image_keys(sample: dict[Any, Any]) -> list[str]:
    keys = (
        ["image"]
        if "image" in sample
        else select_image_fields([key for key in sample if isinstance(key, str)])
    )
    if not keys:
        raise InputError(
            f'expected an "image", a "jpg" or a "png" in the sample, whose keys are {list(sample)}'
        )
    return keys


def _is_collated(items: list[Any]) -> bool:
    """Whether `items` is a collated batch of (image, label) pairs, as opposed to a list of images."""
    dimension_counts = [getattr(item, "ndim", 0) for item in items]
    return len(dimension_counts) > 1 and dimension_counts[0] > max(dimension_counts[1:])


def _is_torchvision_image(value: object) -> bool:
    """Compare by class name, since torchvision need not be installed."""
    return isinstance(value, torch.Tensor) and type(value).__name__ == "Image"


def _warn_if_fallback(mapping: PixelMap) -> PixelMap:
    mapping.status.warn_if_fallback()
    return mapping
