"""Examples, the `std` library and icons."""
