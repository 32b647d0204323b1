"""The editor: the only part of IKun Studio that imports Qt."""

import builtins

import PySide6.QtCore  # noqa: F401

# PySide hooks every later import to look for its `__feature__` switches, which the editor does not use. The hook reads
# and keeps the source of each module: 17 MB, and a slower start.
builtins.__import__ = getattr(builtins, "__orig_import__", builtins.__import__)
