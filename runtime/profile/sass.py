"""The machine code that a GPU would run: NVRTC's cubin, read back with nvdisasm."""

import hashlib
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ikun.model.errors import RunError
from ikun.runtime.toolchain.cache import cached, content_of

INSTALL = "pip install 'ikun-studio[profile]'"
_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+((?:@(!?U?P\w+) +)?([\w.]+)(.*?));")
_LABEL = re.compile(r"`\((.*?)\)")
_DECORATION = re.compile(r"`\(.*?\)|\(\*.*?\*\)|\.reuse|desc\[\w+\]")
_SOURCE_LINE = re.compile(r'kernel\.cu", line (\d+)')
_REGISTER_COUNT = re.compile(rb"\x04\x2f\x08\x00(.{8})", re.S)  # an EIATTR_REGCOUNT record


class Instruction(NamedTuple):
    text: str
    guard: str | None
    op: str
    mods: tuple[str, ...]
    operands: tuple[str, ...]
    target: int  # of a branch, as an index into the code; else -1
    lines: tuple[int, ...]  # of the source, from 0: its own, then each that it was inlined at
    # The scheduling word that ptxas attaches. A scoreboard is 0 to 5, or 7 for none.
    stall: int  # cycles before the warp's next instruction
    sets: int  # the scoreboard that is busy until the result arrives
    waits: int  # a mask of the scoreboards that must be free first


@dataclass(eq=False)
class Function:
    """An entry point, followed by whatever it calls."""

    name: str
    code: list[Instruction]
    labels: dict[int, str]  # by index into the code
    registers: int
    shared: int  # bytes
    constants: dict[int, bytes]  # by bank


def nvdisasm() -> str | None:
    return next(filter(None, (shutil.which("nvdisasm", path=Path(root, "nvidia/cu13/bin")) for root in sys.path)), None)


def disassemble(cubin: bytes) -> dict[str, Function]:
    """Each entry point by name. Instructions have `lines` if the cubin was compiled with `-lineinfo`."""
    sections = _sections(cubin)
    registers = _register_counts({name: content for name, (_, content) in sections.items()})
    banks = {int(name[-1]): data for name, (_, data) in sections.items() if re.fullmatch(r"\.nv\.constant[1-9]", name)}
    functions = {}
    for part in re.split(r"\n\s*\.section\s+\.text\.", _listing(cubin))[1:]:
        if (name := part[: part.index(",")]) in registers:
            code, labels = _parse(part, sections[f".text.{name}"][1])
            shared, _ = sections.get(f".nv.shared.{name}", (0, b""))
            functions[name] = Function(name, code, labels, registers[name], shared, banks)
    return functions


def _listing(cubin: bytes) -> str:
    def make(path: Path) -> None:
        if not (tool := nvdisasm()):
            raise RunError(f"nvdisasm is not installed: {INSTALL}")
        path.with_suffix(".cubin").write_bytes(cubin)
        done = subprocess.run([tool, "-c", "-ndf", "-gi", path.with_suffix(".cubin")], capture_output=True)
        if done.returncode:
            raise RunError(f"nvdisasm failed: {done.stderr.decode(errors='replace').strip()}")
        path.write_bytes(done.stdout)

    return content_of(lambda: cached(hashlib.sha256(cubin).hexdigest(), ".sass", make)).decode(errors="replace")


def _sections(elf: bytes) -> dict[str, tuple[int, bytes]]:
    """The size and the content of each section, by name. One of shared memory has a size alone."""
    (start,), (step, count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<3H", elf, 58)
    headers = [struct.unpack_from("<I20xQQ", elf, start + number * step) for number in range(count)]
    return {_string(elf, headers[names][1] + name): (size, elf[at : at + size]) for name, at, size in headers}


def _string(table: bytes, at: int) -> str:
    return table[at : table.index(0, at)].decode()


def _register_counts(sections: dict[str, bytes]) -> dict[str, int]:
    counts = {}
    for record in _REGISTER_COUNT.findall(sections.get(".nv.info", b"")):
        symbol, count = struct.unpack("<II", record)
        (name,) = struct.unpack_from("<I", sections[".symtab"], 24 * symbol)
        counts[_string(sections[".strtab"], name)] = count
    return counts


def _parse(listing: str, binary: bytes) -> tuple[list[Instruction], dict[int, str]]:
    labels: dict[str, int] = {}
    rows: list[tuple[re.Match[str], tuple[int, ...]]] = []
    lines: tuple[int, ...] = ()
    noted: list[str] = []
    for text in listing.splitlines():
        if found := _INSTRUCTION.match(text):
            lines, noted = tuple(dict.fromkeys(int(line) - 1 for line in noted)) or lines, []
            rows.append((found, lines))
        elif "//## File" in text:
            noted += _SOURCE_LINE.findall(text)
        elif text.endswith(":"):
            labels[text[:-1].strip()] = len(rows)
    code = []
    for found, lines in rows:
        address, text, guard, name, rest = found.groups()
        op, *mods = name.split(".")
        operands = tuple(filter(None, map(str.strip, _DECORATION.sub("", rest).split(","))))
        target = labels.get(label[1], -1) if (label := _LABEL.search(rest)) else -1
        control = struct.unpack_from("<Q", binary, int(address, 16) + 8)[0] >> 41
        scheduling = control & 15, control >> 5 & 7, control >> 11 & 63
        code.append(Instruction(" ".join(text.split()), guard, op, tuple(mods), operands, target, lines, *scheduling))
    targets = {instruction.target for instruction in code}
    return code, {at: label for label, at in labels.items() if at in targets and at}


def own_line(instruction: Instruction, origins: Sequence[Collection[str]]) -> int | None:
    """The innermost of its lines that comes from a node: a helper's instructions count for the line that calls it."""
    own = (line for line in instruction.lines if line < len(origins) and origins[line])
    return next(own, instruction.lines[-1] if instruction.lines else None)


def annotated(cubin: bytes, origins: Sequence[Collection[str]]) -> Iterator[tuple[str, int | None]]:
    """The machine code as text, with the line of the source that each line is for."""
    for name, function in sorted(disassemble(cubin).items()):
        yield f".entry {name}() {{", None
        last = max(at for at, each in enumerate(function.code) if each.op != "NOP")  # the rest is padding
        for at, instruction in enumerate(function.code[: last + 1]):
            if at in function.labels:
                yield f"{function.labels[at]}:", None
            text = instruction.text.removeprefix(guard := f"@{instruction.guard} " if instruction.guard else "")
            yield f"{guard:>7}{_LABEL.sub(lambda label: label[1], text)}", own_line(instruction, origins)
        yield from [("}", None), ("", None)]
