"""Builds a graph for a device, and runs it."""

from ikun.runtime.building import build, build_program, load
from ikun.runtime.devices import DEVICES, best_device

__all__ = ["DEVICES", "best_device", "build", "build_program", "load"]
