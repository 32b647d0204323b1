"""Device memory, and the base of the stand-in libraries' arrays."""

import weakref

import numpy as np

from ikun.runtime import simulator

_live = weakref.WeakValueDictionary()


def allocate(size):
    array = simulator.allocate(size)
    owner = array.base
    _live[address_of(array), size] = owner
    return array


def address_of(array):
    return array.ctypes.data


def at(address, size=None):
    """The bytes from a device address to the end of its allocation, which must still be alive."""
    for (start, length), owner in list(_live.items()):
        if start <= address <= start + length:
            assert size is None or address + size <= start + length, "past the end of an allocation"
            offset = address - address_of(owner)
            return owner.view(np.uint8)[offset : offset + start + length - address][:size]
    assert not address, "not device memory, or freed"
    return np.empty(0, np.uint8)


def on_device(values):
    values = np.asarray(values)
    array = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def poisoned(shape, dtype):
    return allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


class DeviceArray:
    def __init__(self, values):
        self.values = values

    def like(self, values):
        return type(self)(values)

    shape = property(lambda self: self.values.shape)
    nbytes = property(lambda self: self.values.nbytes)

    def __getitem__(self, index):
        return self.like(self.values[(*np.index_exp[index], *(() if Ellipsis in np.index_exp[index] else (...,)))])

    def reshape(self, shape):
        view = self.values.reshape(shape)
        return self.like(view if np.may_share_memory(view, self.values) or not view.size else on_device(view))

    def __ne__(self, other):
        return self.like(on_device(self.values != other))

    def tolist(self):
        return self.values.tolist()

    def item(self):
        return self.values.item()

    def __array__(self, *_, **__):
        raise TypeError("a device array does not turn into a NumPy array by itself")

    def __dlpack_device__(self):
        return 2, 0
