"""A map that forgets, so that an audit's memory doesn't grow with the ledger."""

from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

# How many calls, or runs, may pass between two calls of one run before they seem unrelated.
WITHIN_A_RUN = 5_000
# The same, between the turns of a conversation, or an interrupt and its resume.
BETWEEN_RUNS = 25_000


class Recent(Generic[K, V]):
    """Keeps at least the `size` keys last put, and at most twice as many. Values are truthy."""

    def __init__(self, size: int, on_forget: Callable[[V], None] | None = None) -> None:
        self._size = size
        self._on_forget = on_forget
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._new.get(key) or self._old.get(key)

    def put(self, key: K, value: V) -> None:
        self._new[key] = value
        if len(self._new) >= self._size:
            self._age()

    def forget_all(self) -> None:
        self._age()
        self._age()

    def _age(self) -> None:
        if self._on_forget:
            for key, value in self._old.items():
                if key not in self._new:
                    self._on_forget(value)
        self._old, self._new = self._new, {}
