"""The launch plan as a diagram of kernels and the buffers between them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ikun.lowering import plan as steps
from ikun.lowering.explain.cost import Sizes
from ikun.lowering.explain.diagram import MOST_BOXES, Box, Diagram, Kind, laid_out
from ikun.lowering.explain.listing import NO_ORIGINS, plain
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.lowering.explain.units import counted, in_bytes, joined
from ikun.lowering.plan import Launch, Step
from ikun.lowering.trace import Lowered
from ikun.model.ir.size_expr import describe

_KINDS: dict[str, Kind] = {"input": "input", "output": "output", "scratch": "array", "table": "array"}
_LONGEST_TITLE = 30


def plan_graph(lowered: Lowered, sizes: Sizes) -> Diagram:
    """What runs at those sizes. If more could at others, the whole plan is its `unfolded`."""
    walk = PlanWalk(lowered, sizes)
    running, whole = (_Drawing(lowered, walk, shows_idle).diagram() for shows_idle in (False, True))
    if len(running.boxes) == len(whole.boxes):
        return running
    idle = sum(not walk.runs[id(launch)] for launch in lowered.plan.launches)
    left_out = counted(idle, "launch", "launches") if idle else "steps"
    whole = replace(whole, note=joined(". ", whole.note, "Click to show only what runs at these sizes"))
    return replace(
        running, note=joined(". ", running.note, f"Click to show {left_out} for other sizes"), unfolded=whole
    )


class _Drawing:
    """A buffer is drawn again each time that it is written, so every arrow points forward."""

    def __init__(self, lowered: Lowered, walk: PlanWalk, shows_idle: bool) -> None:
        self._shows_idle = shows_idle
        self.boxes: list[Box] = []
        self.groups: dict[str, str] = {}
        self._plan, self._walk = lowered.plan, walk
        self._latest: dict[str, Box] = {}
        inputs = self._plan.signature.inputs
        self._nodes = {name: each.node for each in inputs for name in self._plan.inputs.get(each.name, ())}
        self._nodes |= {name: result.parameter.node for result in self._plan.outputs for name in result.buffers}

    def diagram(self) -> Diagram:
        self.draw(self._plan.steps, "")
        count = len(self.boxes)
        note = f"The first {MOST_BOXES} of {count:,} kernels and buffers" if count > MOST_BOXES else ""
        return laid_out(self.boxes[:MOST_BOXES], self.groups, note)

    def _is_shown(self, block: Sequence[Step]) -> bool:
        return self._shows_idle or id(block) in self._walk.blocks

    def draw(self, block: Sequence[Step], group: str) -> None:
        for step in block:
            match step:
                case Launch() if not self._shows_idle and not self._walk.runs[id(step)]:
                    pass
                case Launch():
                    box = Box("", "kernel", plain(step.name), self._facts(step), step.origins, group=group)
                    self._act(box, step.buffers, step.written)
                case steps.Copy():
                    self._act(Box("", "operation", "copy", group=group), [step.source], [step.target])
                case steps.Zero():
                    self._act(Box("", "operation", "zero", group=group), [], [step.buffer])
                case steps.Read() | steps.Report():
                    what = "read back" if isinstance(step, steps.Read) else "report errors"
                    self._act(Box("", "check", what, group=group), [step.buffer], [])
                case steps.Swap():
                    pairs = ((step.first, step.second), (step.second, step.first))
                    self._latest |= {name: self._latest[other] for name, other in pairs if other in self._latest}
                case steps.Branch():
                    arms = [arm for arm in (step.then, step.otherwise) if arm and self._is_shown(arm)]
                    if self._shows_idle or len(arms) == 2:
                        self._branch(step, group)
                    elif arms:
                        self.draw(arms[0], group)
                case steps.While() if self._is_shown(step.body):
                    self._inside(f"while {describe(step.condition)}", step.test + step.body)
                case steps.Fork():
                    self._inside(f"stream {plain(step.stream)}", step.steps)

    def _inside(self, title: str, block: Sequence[Step]) -> None:
        key = str(len(self.groups))
        self.groups[key] = title if len(title) <= _LONGEST_TITLE else f"{title[: _LONGEST_TITLE - 1]}…"
        self.draw(block, key)

    def _branch(self, branch: steps.Branch, group: str) -> None:
        """What both arms write is one box after them."""
        before = dict(self._latest)
        self._inside(f"if {describe(branch.condition)}", branch.then)
        first = self._latest
        self._latest = before | {name: box for name, box in first.items() if not box.sources}
        self._inside("otherwise", branch.otherwise)
        for name, box in first.items():
            other = self._latest.get(name)
            if other is None or other is before.get(name):
                self._latest[name] = box
            elif box is not other and box is not before.get(name):
                other.sources, other.group = [*box.sources, *other.sources], group
                if not any(box.key in user.sources for user in self.boxes):
                    self.boxes.remove(box)

    def _facts(self, launch: Launch) -> str:
        runs, variants = self._walk.runs[id(launch)], len(launch.variants)
        if not runs:
            return "not at these sizes"
        where, times = "on the host" if launch.place == "host" else "", f"{runs:,} times" if runs > 1 else ""
        return joined(", ", where, times, f"{variants} variants" if variants > 1 else "") or "kernel"

    def _act(self, box: Box, touched: Sequence[str], written: Iterable[str]) -> None:
        for name in touched:
            if name not in self._latest and self._plan.buffers[name].role in ("input", "table"):
                self._add_buffer(name, [], "")
        box.sources = [self._latest[name].key for name in touched if name in self._latest]
        self._add(box)
        for name in sorted(written):
            self._add_buffer(name, [box.key], box.group)

    def _add_buffer(self, name: str, writers: list[str], group: str) -> None:
        buffer = self._plan.buffers[name]
        detail = joined(", ", "host" if buffer.place == "host" else "", in_bytes(self._walk.sizes[name]))
        origins = frozenset([self._nodes[name]]) if name in self._nodes else NO_ORIGINS
        self._latest[name] = self._add(Box("", _KINDS[buffer.role], plain(name), detail, origins, writers, group))

    def _add(self, box: Box) -> Box:
        box.key = str(int(self.boxes[-1].key) + 1 if self.boxes else 0)
        self.boxes.append(box)
        return box
