"""Faults that the user can mend, each told in one line."""

from collections.abc import Mapping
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
