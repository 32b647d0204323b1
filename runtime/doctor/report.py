"""What the doctor found, as text for a bug report and as JSON."""

import json
import textwrap
from dataclasses import asdict, dataclass, field

from ikun.lowering.explain.units import in_bytes


@dataclass
class Result:
    case: str
    failure: str = ""
    not_run: str = ""  # why
    entry_points: int = 0  # that were launched


@dataclass
class Speed:
    case: str
    sizes: str
    failure: str = ""
    bytes_per_second: float = 0.0
    copy_bytes_per_second: float = 0.0


@dataclass
class Report:
    device: str = ""
    missing: str = ""  # why the device cannot be used
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    cases: list[str] = field(default_factory=list)  # that are to be run
    timed: dict[str, str] = field(default_factory=dict)  # those that are to be timed too, with their sizes
    results: list[Result] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def done(self) -> int:
        return len(self.results) + len(self.speeds)

    @property
    def total(self) -> int:
        return len(self.cases) + len(self.timed)

    @property
    def right(self) -> list[Result]:
        return [each for each in self.results if not each.failure and not each.not_run]

    @property
    def failures(self) -> dict[str, str]:
        found = {each.case: each.failure for each in self.results}
        found |= {f"{each.case}, when timed": each.failure for each in self.speeds}
        return {name: failure for name, failure in found.items() if failure}

    @property
    def passed(self) -> bool:
        return bool(self.right) and not self.failures and self.done == self.total

    @property
    def verdict(self) -> str:
        if self.missing:
            return f"FAILED: {self.device or 'the device'} cannot be used: {self.missing}"
        if self.failures:
            return f"FAILED on {self.device}: {len(self.failures)} of {self.done} checks."
        if not self.passed:
            return f"Not finished: {len(self.right) + len(self.speeds)} of {self.total or 'the'} checks have run."
        return f"All is well on {self.device}, after {self.seconds:.0f} s."

    def as_json(self) -> str:
        return json.dumps({"passed": self.passed, **asdict(self)}, indent=1) + "\n"

    def as_text(self) -> str:
        facts = {"device": self.device, **self.versions} if self.device else {}
        width = max(map(len, [*facts, *self.timed]), default=0)
        paragraphs = ["\n".join(f"{name:{width}}  {value}" for name, value in facts.items()), *self.notes]
        if good := self.right:
            launched = sum(each.entry_points for each in good)
            heading = f"Passed {len(good)} of {len(self.cases)} cases" + f", in {launched} entry points" * bool(
                launched
            )
            names = textwrap.fill(", ".join(each.case for each in good), 98, break_on_hyphens=False)
            paragraphs.append(f"{heading}:\n{textwrap.indent(names, '  ')}")
        paragraphs += [f"Not run, {each.case}: {each.not_run}" for each in self.results if each.not_run]
        if timed := [each for each in self.speeds if not each.failure]:
            paragraphs.append("\n".join(_speed_line(each, width) for each in timed))
        paragraphs += [f"Failed {name}:\n{textwrap.indent(why, '  ')}" for name, why in self.failures.items()]
        return "\n\n".join(filter(None, [*paragraphs, self.verdict]))


def _speed_line(speed: Speed, width: int) -> str:
    rate, copy = speed.bytes_per_second, speed.copy_bytes_per_second
    share = f"{rate / copy:4.0%} of a copy's {in_bytes(copy):>7}/s"
    return f"{speed.case:{width}}  {in_bytes(rate):>8}/s  {share}  at {speed.sizes}"
