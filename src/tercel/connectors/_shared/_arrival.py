"""A run's input as a list of messages, of which the user's new ones are checked as one text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from tercel.messages import Role

T = TypeVar("T")

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}


def read_role(role: str) -> Role:
    """Who says a message's words. A role that is not known is the user's, whose text is checked."""
    return _ROLES.get(role, "user")


class Arrival(Generic[T]):
    """The user's messages since the model or a tool last spoke are `new`.

    Args:
        role_of: gives `user`, `system`, or anything else for what the agent said or did.
        is_stored: a session will keep the whole list. Nothing shows that an earlier message of the
            user has been checked, so all count as new.
    """

    def __init__(
        self, items: Sequence[T], role_of: Callable[[T], str | None], *, is_stored: bool = False
    ) -> None:
        self.items = list(items)
        self._new: list[int] = []
        for index, role in enumerate(map(role_of, items)):
            if role == "user":
                self._new.append(index)
            elif role != "system" and not is_stored:
                self._new.clear()

    @property
    def new(self) -> list[T]:
        return [self.items[index] for index in self._new]

    @property
    def others(self) -> list[T]:
        new = set(self._new)
        return [item for index, item in enumerate(self.items) if index not in new]

    def replaced(self, stand_in: T) -> list[T]:
        """The items with `stand_in` for all the new ones, where the last of them stood."""
        items = self.others
        items.insert(self._new[-1] - len(self._new) + 1 if self._new else len(items), stand_in)
        return items

    @staticmethod
    def join(texts: Iterable[str]) -> str:
        """Several messages as the one text that the input orbitals read."""
        return "\n\n".join(texts)
