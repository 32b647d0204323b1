"""Estimates a graph's time on an H100 from its machine code, with no GPU. docs/profiler.md says how far to trust it."""

from ikun.runtime.profile.profiling import lacks, profile, profile_compiled
from ikun.runtime.profile.results import Profile

__all__ = ["Profile", "lacks", "profile", "profile_compiled"]
