"""Runs CUDA and Metal text on the CPU, unchanged, and stops at what a GPU would get wrong in silence.

program = Program(source, "cuda")
program.launch("scale", grid=(4,), block=(128,), arguments=[x, y, struct.pack("if", n, a)])
"""

from ikun.runtime.simulator.program import Program, SimulatorFault, allocate, build_engine, build_library

__all__ = ["Program", "SimulatorFault", "allocate", "build_engine", "build_library"]
