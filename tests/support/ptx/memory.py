"""Global and shared memory, with the checks of a sanitizer. An access has an address for each lane."""

import ctypes

import numpy as np

POISON = 0xFF  # a NaN in every floating-point type


class Fault(AssertionError):
    pass


def _places(addresses, size):
    if (addresses % size).any():
        raise Fault(f"a misaligned access of {size} bytes")
    return addresses[:, None] + np.arange(size)


class Global:
    """The host's memory, within these ranges of addresses."""

    def __init__(self, spans):
        self.regions = [
            (span, np.ctypeslib.as_array((ctypes.c_uint8 * len(span)).from_address(span.start)))
            for span in spans
            if span
        ]

    def _find(self, addresses, size):
        low, high = int(addresses.min()), int(addresses.max()) + size - 1
        for span, data in self.regions:
            if low in span and high in span:
                return data, _places(addresses, size) - span.start
        raise Fault(f"the addresses {low:#x} to {high:#x} are in none of the kernel's tensors")

    def read(self, addresses, size, warp):
        data, places = self._find(addresses, size)
        return data[places]

    def write(self, addresses, values, warp):
        data, places = self._find(addresses, values.shape[1])
        data[places] = values


class Shared:
    """Between two barriers, no warp may read a byte that another writes."""

    def __init__(self, size):
        self.data = np.full(size, POISON, np.uint8)
        self.readers, self.writers, self.updaters = self.users = np.zeros(
            (3, size), np.uint32
        )  # bits of warps

    def barrier(self):
        self.users[:] = 0

    def _use(self, addresses, size, warp, own, *others):
        if addresses.min() < 0 or addresses.max() + size > len(self.data):
            raise Fault(f"an access outside the {len(self.data)} bytes of shared memory")
        places, bit = _places(addresses, size), np.uint32(1 << warp)
        if any((users[places] & ~bit).any() for users in others):
            raise Fault("a race with another warp in shared memory")
        own[places] |= bit
        return places

    def read(self, addresses, size, warp):
        return self.data[self._use(addresses, size, warp, self.readers, self.writers, self.updaters)]

    def write(self, addresses, values, warp):
        self.data[self._use(addresses, values.shape[1], warp, self.writers, self.readers, self.updaters)] = (
            values
        )

    def update(self, addresses, values, operation, warp):
        """An atomic on words. Returns what each lane found."""
        self._use(addresses, 4, warp, self.updaters, self.readers, self.writers)
        words, found = self.data.view(values.dtype), np.empty_like(values)
        for lane, place in enumerate(addresses // 4):
            found[lane] = words[place]
            words[place] = operation(found[lane], values[lane])
        return found
