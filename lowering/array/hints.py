"""Reads the marks: those that shape the plan stay, and the others stop standing in the way of fusion."""

from dataclasses import replace

from ikun.lowering.array.rewrite import Rewriter, Rules
from ikun.lowering.trace import Log
from ikun.model.ir.builder import credit
from ikun.model.ir.node import BARRIERS, CONTEXTS, Mark, Node, walk, whole_of
from ikun.model.ir.program import Program

HINTS = Rules()
_SCHEDULES = ("tiled", "unrolled", "vectorized", "scheduled")


class _Reader(Rewriter):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder, HINTS, log)
        self.marks = [node.attr for node in walk(program.roots) if node.op == "mark"]
        self.uses_host = log.target.gpu and any(mark.kind == "cpu" for mark in self.marks)


@HINTS.on("mark", "note hint")
def _note_hint(rw: Rewriter, node: Node) -> Node | None:
    """A schedule, a register or a copy changes no value: it is noted for the loop that computes it, which may fuse."""
    assert isinstance(rw, _Reader)
    mark: Mark = node.attr
    value = node.args[0]
    if mark.kind == "aos":
        rw.log.warn(mark.node, "Only inputs and outputs are interleaved; between them each field is fused on its own")
    elif mark.kind in CONTEXTS and node.free:
        if mark.kind in ("cpu", "async") and rw.log.target.gpu:
            rw.log.warn(
                mark.node, "This is inside a loop, so it runs where the loop does", "Put the context round the loop."
            )
    elif mark.kind in ("cpu", "gpu"):
        return None if rw.uses_host else value
    elif mark.kind in BARRIERS:
        if mark.kind == "stage" and node.free and value.op not in ("var", "state"):
            value.label = str(mark.setting)
        return None
    if mark.kind in _SCHEDULES:
        credit(whole_of(value), frozenset([mark.node]))
    return value


def read_hints(program: Program, log: Log) -> Program:
    reader = _Reader(program, log)
    if not reader.marks:
        return program
    hints = tuple(dict.fromkeys(mark for mark in reader.marks if mark.kind in _SCHEDULES))
    # Only a GPU's schedules have names, so such a hint says nothing to the CPU.
    hints = tuple(mark for mark in hints if log.target.gpu or mark.kind != "scheduled")
    return replace(reader.program(program), hints=hints)
