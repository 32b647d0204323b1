"""Schedules for the CPU. A block is a task for one thread, and its innermost loops are those that vectorise."""

from ikun.lowering.schedule.cpu.folds import whole_fold
from ikun.lowering.schedule.cpu.maps import maps
from ikun.lowering.schedule.cpu.scans import column_scans, whole_scan
from ikun.lowering.schedule.cpu.scatters import scatter

__all__ = ["column_scans", "maps", "scatter", "whole_fold", "whole_scan"]
