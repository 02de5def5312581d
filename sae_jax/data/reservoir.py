"""A sample of a table's rows, in memory that depends on the sample's size alone."""

import heapq
from collections.abc import Callable, Iterable

import xxhash


def sample_items[T](items: Iterable[T], count: int, get_key: Callable[[T], str]) -> list[T]:
    """Return up to `count` items with distinct keys from all of `items`, in their original order.

    Those whose keys hash lowest are kept, so a smaller sample is part of a larger one.
    """
    selected: dict[int, T] = {}
    heap: list[int] = []
    for item in items:
        priority = xxhash.xxh3_64_intdigest(get_key(item).encode())
        if priority not in selected:
            selected[priority] = item
            heapq.heappush(heap, -priority)
            if len(heap) > count:
                del selected[-heapq.heappop(heap)]
    return list(selected.values())
