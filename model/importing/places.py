"""Where in the user's code each step was made, and the names that the code gives to steps."""

import ast
import linecache
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from types import FrameType
from typing import NamedTuple

from ikun.model.authoring import Step
from ikun.model.errors import GraphError

_LIBRARIES = frozenset({"ikun", "numpy", "scipy", "torch", "einops", "contextlib", "functools", "importlib"})


class Call(NamedTuple):
    """A line that one run of a function is at."""

    run: int
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}, line {self.line}" + (f", in `{code[:100]}`" if code else "")


Place = tuple[Call, ...]  # outermost first


def is_users(namespace: Mapping[str, object]) -> bool:
    """Whether the code with those globals is the user's."""
    return str(namespace.get("__name__")).partition(".")[0] not in _LIBRARIES


class Stack:
    """Reads the user's part of the stack, below the function that made this."""

    def __init__(self) -> None:
        self._callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._runs: dict[FrameType, int] = {}

    def place(self) -> Place:
        calls = []
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame in self._callers:
                break
            if is_users(frame.f_globals):
                run = self._runs.setdefault(frame, len(self._runs))
                calls.append(Call(run, frame.f_code.co_name, frame.f_code.co_filename, line))
        return tuple(reversed(calls))


def fault_at(place: Place, cause: object) -> GraphError:
    return GraphError(f"{place[-1]}: {cause}" if place else str(cause))


def located(error: BaseException) -> GraphError:
    """An exception from the user's code, with the last line of theirs that it passed."""
    lines = [
        (frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_globals)
    ]
    place = tuple(Call(0, code.co_name, code.co_filename, line) for code, line in lines)
    summary = str(error).strip().partition("\n\n")[0][:600]
    return fault_at(place, error if isinstance(error, GraphError) else f"{type(error).__name__}: {summary}")


class _Assignment(NamedTuple):
    line: int
    names: tuple[str, ...]


def _target_names(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Tuple(elts=items):
            for item in items:
                yield from _target_names(item)
        case ast.Subscript(value=array):
            yield from _target_names(array)
        case ast.Name(id=name) | ast.Attribute(attr=name) if name != "_":
            yield name


@lru_cache(8)
def _assignments(source: str) -> dict[int, _Assignment]:
    """By each line that they span."""
    found: dict[int, _Assignment] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has changed since it ran
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            names = tuple(_target_names(node.targets[0] if isinstance(node, ast.Assign) else node.target))
            found |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), _Assignment(node.lineno, names))
    return found


def name_steps(places: Mapping[Step, Place], results: Iterable[Step]) -> None:
    """A statement's name goes to the last step that it made and later code reads. `places` is in order of making."""
    users: dict[Step, set[Step | None]] = defaultdict(set, {step: {None} for step in results})
    for step in reversed(list(places)):
        for source in step.sources() if step in users else ():
            users[source].add(step)
    live = [step for step in places if step in users and any(step.sources())]
    files = {call.file for step in live for call in places[step]}
    assignments = {file: _assignments("".join(linecache.getlines(file))) for file in files}
    for depth in reversed(range(max((len(places[step]) for step in live), default=0))):

        def statement(step: Step, depth: int = depth) -> tuple[int, _Assignment | None]:
            call = places[step][depth] if depth < len(places[step]) else None
            return (call.run, assignments[call.file].get(call.line)) if call else (0, None)

        for (_, assignment), run in groupby(live, statement):
            if assignment and assignment.names:
                made = dict.fromkeys(run)
                read = [step for step in made if not users[step] <= made.keys()]
                if len(assignment.names) == 1:
                    read[-1].name = assignment.names[0]
                # A function may make its results in another order than it returns them.
                elif len(read) == len(assignment.names) and all(len(places[step]) == depth + 1 for step in read):
                    for step, name in zip(read, assignment.names):
                        step.name = name
