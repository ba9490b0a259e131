"""Faults that the user can mend, each told in one line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """A fault that the user can mend. The message is the one line that they see."""


class RewardError(InputError):
    """A task's reward raised the exception that is this one's cause."""


def check_fit(source: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse the first setting, or tensor's shape, in which a file differs from what is wanted."""
    for key in [*wanted, *found]:
        has = shape_or_value(found.get(key, "absent"))
        needs = shape_or_value(wanted.get(key, "absent"))
        if has != needs:
            raise InputError(f"{source} does not fit: its {key} is {has}, but should be {needs}")


def shape_or_value(entry: Any) -> Any:
    return getattr(entry, "shape", entry)


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Blame `source` for what goes wrong. The Hub, JSON and safetensors each fail in many ways."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        reason = f"{source} cannot be loaded: {type(error).__name__}: {error}"
        raise InputError(reason.splitlines()[0]) from error


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError, which only its allocator's name gives away."""
    if type(error).__name__.endswith("MemoryError"):  # Python's, or torch's OutOfMemoryError
        return True
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
