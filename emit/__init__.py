"""Kernel IR as CUDA, Metal or C++ text."""

from ikun.emit.compiled import Compiled, compile, compile_program, render

__all__ = ["Compiled", "compile", "compile_program", "render"]
