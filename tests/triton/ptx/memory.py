"""All that a launch may address, in one array, with gaps that no access may touch."""

import numpy as np

_ALIGNMENT = 1024
_JUNK = 0xA5


class Fault(AssertionError):
    """What would be fatal or undefined on a GPU."""


class Memory:
    def __init__(self):
        self.bytes, self._is_valid = np.zeros(0, np.uint8), np.zeros(0, bool)
        self._pieces, self._size = [], _ALIGNMENT

    def reserve(self, size, *, count=1, misalignment=0):
        """The addresses of `count` new regions."""
        stride = -(-(size + misalignment + 1) // _ALIGNMENT) * _ALIGNMENT
        starts = self._size + misalignment + stride * np.arange(count, dtype=np.uint64)
        self._pieces.append((self._size, count, stride, slice(misalignment, misalignment + size)))
        self._size += stride * count
        return starts

    def allocate(self):
        """Ends the reserving."""
        self.bytes = np.full(self._size, _JUNK, np.uint8)
        self._is_valid, self.loaded, self.stored, self.combined = np.zeros((4, self._size), bool)
        self.overwrites = False
        for start, count, stride, inside in self._pieces:
            self._is_valid[start : start + count * stride].reshape(count, stride)[:, inside] = True

    def load(self, addresses, size, count, *, is_global=False):
        """For each of `count` adjacent elements of `size` bytes, its bits at each address."""
        places = self._places(addresses, size * count)
        if is_global:
            self.loaded[places] = True
        return self.bytes[places].view(f"u{size}").T.astype(np.uint64)

    def store(self, addresses, size, elements, *, is_global=False):
        places = self._places(addresses, size * len(elements))
        if is_global:
            self.overwrites |= self.stored[places].any() or len(np.unique(addresses)) < len(addresses)
            self.stored[places] = True
        self.bytes[places] = np.stack(elements, 1).astype(f"u{size}").view(np.uint8)

    def combine(self, addresses, size, elements, function):
        """Atomically. Threads with the same address take turns. Returns what each found."""
        self.combined[self._places(addresses, size * len(elements))] = True
        waiting, found = np.arange(len(addresses)), np.zeros((len(elements), len(addresses)), np.uint64)
        while len(waiting):
            _, firsts = np.unique(addresses[waiting], return_index=True)
            turn, waiting = waiting[firsts], np.delete(waiting, firsts)
            earlier = found[:, turn] = self.load(addresses[turn], size, len(elements))
            self.store(addresses[turn], size, [function(old, new[turn]) for old, new in zip(earlier, elements)])
        return found

    def _places(self, addresses, size):
        if (addresses % size).any():
            raise Fault(f"an access of {size} bytes is misaligned")
        places = addresses.view(np.int64)[:, None] + np.arange(size)
        if (addresses >= self._size).any() or not self._is_valid[places].all():
            raise Fault("a kernel accesses memory outside its tensors")
        return places
