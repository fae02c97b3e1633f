"""Files that hold many patches: HDF5 in the layouts of CLAM and PCam, and WebDataset's tars."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.codecs.decoding import translate_read_errors
from isostain.patches.stores.base import NoPatchesError, Store

STORE_SUFFIXES = (".h5", ".hdf5", ".tar")
_COMPRESSED_SUFFIXES = (*(f"{suffix}.gz" for suffix in STORE_SUFFIXES), ".tgz")


def is_store(path: PathLike) -> bool:
    """Whether a file's name has the suffix of a store, compressed or not."""
    return str(path).lower().endswith(STORE_SUFFIXES + _COMPRESSED_SUFFIXES)


@contextmanager
def open_store(path: PathLike) -> Iterator[Store]:
    """Raises `InputError` if the file is damaged or has the wrong shape, `NoPatchesError` if it has no images."""
    path = Path(path)
    if path.name.lower().endswith(_COMPRESSED_SUFFIXES):
        raise InputError(
            f"{path} is compressed, which prevents random access to its patches: gunzip it first"
        )
    # Imported here, since most runs need neither.
    from isostain.patches.stores.hdf5 import Hdf5Store
    from isostain.patches.stores.tar import TarStore

    with ExitStack() as stack:
        with translate_read_errors(path):
            store = (TarStore if path.suffix.lower() == ".tar" else Hdf5Store)(path, stack)
        yield store


def may_hold_patches(path: PathLike) -> bool:
    """False only for a valid file without images. A damaged file counts, so that its job reports the error."""
    from isostain.patches.stores.tar import starts_with_images

    try:
        if Path(path).suffix.lower() == ".tar":
            return starts_with_images(Path(path))
        with open_store(path):
            return True
    except InputError as error:
        return not isinstance(error, NoPatchesError)
