"""The host's side of a call, in Python.

`python.py` prints a launch plan as functions. The other modules are what those functions call. They import nothing of
ours but each other, so the devices import them and the export bundles carry their text.
"""
