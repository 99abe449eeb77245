"""Refuses a model that reads a tensor after it has changed it in place, since a graph's values never change."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views would share."""

    changes: int = 0


class InPlaceWork:
    """Knows, for each stand-in, its memory and how often that had been changed when the stand-in was made."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[object, tuple[_Memory, int]] = WeakKeyDictionary()

    def note_view(self, view: object, x: object) -> None:
        self._seen[view] = self._entry(x)

    def note_change(self, result: object, x: object) -> None:
        """From now on, only `result` shows what the memory of `x` holds."""
        memory, _ = self._entry(x)
        memory.changes += 1
        self._seen[result] = (memory, memory.changes)

    def check_unchanged(self, x: object) -> None:
        memory, changes = self._entry(x)
        if memory.changes != changes:
            raise NotImplementedError(
                "it reads a tensor that was changed in place, as by `inplace=True` or `+=`; "
                "write that step so that it makes a new tensor"
            )

    def _entry(self, x: object) -> tuple[_Memory, int]:
        return self._seen.setdefault(x, (_Memory(), 0))
