"""Transforms for training loops, on tensors, arrays and PIL images."""

from isostain.errors import requires_extra

with requires_extra("torch"):
    from isostain.torch.layer import StainMapLayer
    from isostain.torch.slide_patches import SlidePatches
    from isostain.torch.transforms import NormalizeStain, RandomStaining, StainJitter

__all__ = ["NormalizeStain", "RandomStaining", "SlidePatches", "StainJitter", "StainMapLayer"]
