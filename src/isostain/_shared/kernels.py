"""Compile kernels with Numba."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numba

_OPTIONS: dict[str, Any] = {
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "arcp"},
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with Numba. The kernel releases the GIL, and is cached on disk.

    Numba invalidates a cache only when the kernel's own file changes, so a kernel must not call one in another file.
    Compilation delays the first run. Plain loops over preallocated arrays compile fastest: NumPy functions, slices
    and each new type signature increase the compile time.
    """
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # no writable cache directory: compile in each run
        compiled.enable_caching()
    compiled.compile = pause_garbage_collection()(compiled.compile)  # cuts compile time by a sixth
    return cast(Function, compiled)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector during work that allocates many objects."""
    if not gc.isenabled():  # already disabled by the user, or by another thread
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a scalar function into the kernels that call it, so that their loops can vectorize."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(function, **options))
