"""All that a launch may address, in one array, with gaps that no access may touch."""

import numpy as np

_ALIGNMENT = 1024
_JUNK = 0xA5
_SEVERAL = -1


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
        self._is_valid, self.combined = np.zeros((2, self._size), bool)
        # For each byte: 0, one more than the number of the only program that did so, or _SEVERAL.
        self._loaded_by, self._stored_by = np.zeros((2, self._size), np.int32)
        self.overwrites = False
        for start, count, stride, inside in self._pieces:
            self._is_valid[start : start + count * stride].reshape(count, stride)[:, inside] = True

    @property
    def loaded(self):
        return self._loaded_by != 0

    @property
    def stored(self):
        return self._stored_by != 0

    def programs_race(self, *, scatters):
        """Whether one writes what another loads. Only if it `scatters` may a kernel's programs store to one place."""
        is_shared = self._stored_by == _SEVERAL
        is_foreign = is_shared | self.combined | (self.stored & (self._stored_by != self._loaded_by))
        return (self.loaded & is_foreign).any() or (is_shared.any() and not scatters)

    def load(self, addresses, size, count, programs=None):
        """For each of `count` adjacent elements of `size` bytes, its bits at each address.

        For global memory, `programs` says whose each address is.
        """
        places = self._places(addresses, size * count)
        if programs is not None:
            _note(self._loaded_by, places, programs)
        return self.bytes[places].view(f"u{size}").T.astype(np.uint64)

    def store(self, addresses, size, elements, programs=None):
        places = self._places(addresses, size * len(elements))
        if programs is not None:
            self.overwrites |= self._stored_by[places].any() or len(np.unique(addresses)) < len(addresses)
            _note(self._stored_by, places, programs)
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


def _note(users, places, programs):
    own, earlier = programs.astype(np.int32)[:, None] + 1, users[places]
    users[places] = own
    users[places[(users[places] != own) | ((earlier != 0) & (earlier != own))]] = _SEVERAL
