"""What a printed launch plan calls at run time: the checks of arguments, and a host for each array library.

These modules import nothing of ours but each other and `RunError`, so the devices import them and the export bundles
carry their text.
"""
