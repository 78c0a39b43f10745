"""Memory for the cpu backend's large tensors, used again while any of them lives and returned with the last.

The C library maps such a tensor afresh and unmaps it when it dies. The page faults that follow can cost more than the
convolution that fills it, above all in a virtual machine.
"""

import bisect
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

# The C library does well with smaller ones.
MIN_BYTES = 1 << 19
# Only the part that has been written to is resident.
SEGMENT_BYTES = 1 << 28
_ALIGNMENT = 64


class _Segment:
    """One mapping, and the sorted ranges of it that no tensor has."""

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        # A kernel without huge pages refuses.
        with suppress(OSError):
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.gaps = [(0, size)]

    @property
    def is_idle(self) -> bool:
        return self.gaps == [(0, len(self.memory))]

    def take(self, size: int) -> int | None:
        """The first gap that fits, which keeps the pages in use together."""
        for place, (begin, end) in enumerate(self.gaps):
            if end - begin >= size:
                self.gaps[place : place + 1] = [(begin + size, end)] if end - begin > size else []
                return begin
        return None

    def give_back(self, begin: int, end: int) -> None:
        place = bisect.bisect(self.gaps, (begin, end))
        if place < len(self.gaps) and self.gaps[place][0] == end:
            end = self.gaps.pop(place)[1]
        if place and self.gaps[place - 1][1] == begin:
            place -= 1
            begin = self.gaps.pop(place)[0]
        self.gaps.insert(place, (begin, end))

    def drop_idle_pages(self) -> None:
        for begin, end in self.gaps:
            first, last = _round_up(begin, mmap.PAGESIZE), end // mmap.PAGESIZE * mmap.PAGESIZE
            if first < last:
                self.memory.madvise(mmap.MADV_DONTNEED, first, last - first)


class _Arena:
    """Its tensors hold it, and nothing else does."""

    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        # A tensor can die on any thread and in the middle of `take`, so all it does is leave a note here.
        self.returned: list[tuple[_Segment, int, int]] = []

    def take(self, size: int) -> memoryview:
        self._collect()
        padded = _round_up(size, _ALIGNMENT)
        segment, begin = self._find(padded)
        view = memoryview(segment.memory)[begin : begin + size]
        weakref.finalize(view, self._note, segment, begin, begin + padded).atexit = False
        return view

    def drop_idle_pages(self) -> None:
        self._collect()
        for segment in self.segments:
            segment.drop_idle_pages()

    def _collect(self) -> None:
        while self.returned:
            segment, begin, end = self.returned.pop()
            segment.give_back(begin, end)

    def _find(self, size: int) -> tuple[_Segment, int]:
        for segment in self.segments:
            if (begin := segment.take(size)) is not None:
                return segment, begin
        # Idle segments that are too small would pile up under tensors that keep growing.
        self.segments = [segment for segment in self.segments if not segment.is_idle]
        self.segments.append(_Segment(max(size, SEGMENT_BYTES)))
        return self._find(size)

    def _note(self, segment: _Segment, begin: int, end: int) -> None:
        self.returned.append((segment, begin, end))


_lock = threading.Lock()
# At most one.
_arenas: weakref.WeakSet[_Arena] = weakref.WeakSet()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty` on the CPU, but a large one's storage cannot grow."""
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_BYTES or sys.platform != "linux":
        return torch.empty(shape, dtype=dtype, device="cpu")
    with _lock:
        (arena,) = list(_arenas) or [_first_arena()]
        memory = arena.take(size)
    # Not `view`: autograd forbids writing to a view that a custom function returns.
    return torch.frombuffer(memory, dtype=dtype).resize_(tuple(shape))


def _first_arena() -> _Arena:
    _watch_forks()
    _arenas.add(arena := _Arena())
    return arena


def _before_fork() -> None:
    """A loader's workers would otherwise keep a copy of every idle page that this process writes to again."""
    _lock.acquire()
    for arena in _arenas:
        arena.drop_idle_pages()


@cache
def _watch_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
