"""The outcome of one image's measurement, so that a batch continues past images that cannot be measured."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from isostain.errors import UnmeasurableError


@dataclass(frozen=True, slots=True)
class Result[Value]:
    """A value, or the error that prevented it."""

    _value: Value | None = None
    error: UnmeasurableError | None = None

    def get_value(self) -> Value:
        """Return the value, or raise the error."""
        if self.error is not None:
            raise self.error
        return cast(Value, self._value)

    def map_value[Output](self, function: Callable[..., Output], *arguments: Any) -> Result[Output]:
        """Return the result of `function(value, *arguments)`. An existing error is propagated."""
        if self.error is not None:
            return Result(error=self.error)
        return capture_result(function, self._value, *arguments)


def capture_result[Value](function: Callable[..., Value], *arguments: Any, **options: Any) -> Result[Value]:
    """Call `function`, and capture any `UnmeasurableError`."""
    try:
        return Result(function(*arguments, **options))
    except UnmeasurableError as error:
        return Result(error=error.with_traceback(None))  # a traceback would keep the image in memory


def map_results[Value, Output](
    function: Callable[[list[Value]], Iterable[Result[Output]]], results: Sequence[Result[Value]]
) -> list[Result[Output]]:
    """Call `function` once, on the values of `results`. Errors keep their indices in the output."""
    values = [result.get_value() for result in results if result.error is None]
    outputs = iter(function(values) if values else ())
    return [next(outputs) if result.error is None else Result(error=result.error) for result in results]
