"""The normalization methods. To add one, subclass `base.Method` in a new module and list it in `METHODS`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isostain.errors import InputError

if TYPE_CHECKING:
    from isostain.methods.base import Method

# Classes are named, not imported, so that the command line can list them without loading NumPy.
METHODS = {
    "dcgmm": "dcgmm.method.Dcgmm",
    "dcgmm-spatial": "dcgmm.spatial.DcgmmSpatial",
    "gmm": "gmm.Gmm",
    "macenko": "macenko.Macenko",
    "vahadane": "vahadane.Vahadane",
    "ruifrok": "ruifrok.Ruifrok",
    "reinhard": "reinhard.Reinhard",
    "histogram": "histogram.Histogram",
    "khan": "khan.Khan",
    "bejnordi": "bejnordi.Bejnordi",
}


def get_method_class(name: str) -> type[Method[Any]]:
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}: choose from {', '.join(METHODS)}")
    module, class_name = METHODS[name].rsplit(".", 1)
    return getattr(import_module(f"{__name__}.{module}"), class_name)
