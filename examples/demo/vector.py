"""Python's view of vector.c."""

import ctypes
import os

_library = ctypes.CDLL(os.environ.get("VECTOR_LIBRARY", "./libvector.so"))


def _storage(values):
    return (ctypes.c_int * len(values))(*values) if values else None


def dot(left, right):
    return _library.vector_dot(_storage(left), _storage(right), len(left))


def maximum(values):
    return _library.vector_max(_storage(values), len(values))


def first(values):
    return _library.vector_first(_storage(values))


def synchronize():
    _library.vector_synchronize()


def running_total(values):
    return _library.vector_running_total(_storage(values), len(values))


def devices():
    return os.environ["ROCR_VISIBLE_DEVICES"].split(",")
