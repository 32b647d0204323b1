"""Schedules for the CPU. A block is a task for one thread, and its innermost loops are those that vectorise."""

from ikun.lowering.schedule.cpu.columns import column_passes, has_short_columns, passed_axis
from ikun.lowering.schedule.cpu.folds import whole_fold
from ikun.lowering.schedule.cpu.loops import by_size, in_one_task, may_be_one_task
from ikun.lowering.schedule.cpu.maps import maps
from ikun.lowering.schedule.cpu.scans import column_scans, whole_scan
from ikun.lowering.schedule.cpu.scatters import scatter

__all__ = [
    "by_size",
    "column_passes",
    "column_scans",
    "has_short_columns",
    "in_one_task",
    "maps",
    "may_be_one_task",
    "passed_axis",
    "scatter",
    "whole_fold",
    "whole_scan",
]
