"""Type aliases that several layers share."""

import os
from collections.abc import Callable, Iterable

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Progress = Callable[[float, float], object]
"""A callback that receives the completed and the total amount of work."""
