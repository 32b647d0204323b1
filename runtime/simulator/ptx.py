"""Turns the inline PTX and the dynamic shared memory of a CUDA source into calls of the engine.

Each `asm` statement is run as its own text and operands say. No line moves.
"""

import re
from typing import NamedTuple

_STRING = r'"(?:\\.|[^"\\\n])*"'
_STATEMENT = re.compile(
    rf"//[^\n]*|/\*.*?\*/|{_STRING}|\basm(?:\s+volatile)?\s*\(\s*((?:{_STRING}\s*)+)((?:{_STRING}|[^;\"])*)\)\s*;", re.S
)
_DYNAMIC = re.compile(r"\bextern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\[\];")
_MMA = re.compile(r"mma\.sync\.aligned\.m(\d+)n8k(\d+)\.row\.col\.(f32|s32)\.(\w+)\.(\w+)\.\3")
_LDMATRIX = re.compile(r"ldmatrix\.sync\.aligned(?=.*\.m8n8)(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?\.shared\.b16")
_COPY = re.compile(r"cp\.async\.c([ag])\.shared\.global")
_FORMATS = ("f16", "bf16", "tf32", "s8", "u8", "e4m3", "e5m2")  # in the order of the engine's Format
_SHAPES = {
    **dict.fromkeys(["f16", "bf16"], ("16x8", "16x16")),
    "tf32": ("16x4", "16x8"),
    **dict.fromkeys(["s8", "u8"], ("8x16", "16x16", "16x32")),
    **dict.fromkeys(["e4m3", "e5m2"], ("16x32",)),
}
_FAMILIES = {"u8": "s8", "e5m2": "e4m3"}


class _Operand(NamedTuple):
    constraint: str
    code: str


class _InvalidError(Exception):
    """ptxas would refuse the statement, or the simulator does not know it."""


def translated(source: str) -> str:
    def statement(found: re.Match[str]) -> str:
        text = "".join(part[1:-1] for part in re.findall(_STRING, found[1] or ""))
        if not text:
            return found[0]
        try:
            code = _instruction(re.sub(r"\\[nt]", " ", text).strip(), _operands(found[2]))
        except _InvalidError as error:  # an error only if the preprocessor keeps it
            code = f'static_assert(false, "{error}");'
        return f"{{ {code} }}" + "\n" * found[0].count("\n")

    return _DYNAMIC.sub(r"\1* \2 = (\1*)ikun_sim::dynamic_shared();", _STATEMENT.sub(statement, source))


def _operands(lists: str) -> list[_Operand]:
    operands = []
    for start in re.finditer(r'"([=+]?[a-z])"\s*\(', lists):
        depth, end = 1, start.end()
        while depth:
            depth, end = depth + (lists[end] == "(") - (lists[end] == ")"), end + 1
        operands.append(_Operand(start[1], " ".join(lists[start.end() - 1 : end].split())))
    return operands


def _instruction(text: str, operands: list[_Operand]) -> str:
    if not (parts := re.fullmatch(r"([\w.]+)([^;]*);", text)):
        raise _InvalidError("the simulator runs one PTX instruction for each asm statement")
    opcode = parts[1]
    groups = [re.findall(r"%?\d+", group) for group in re.findall(r"\{[^}]*\}|[^,\s][^,]*", parts[2])]
    if any(int(word[1:]) >= len(operands) for group in groups for word in group if word[0] == "%"):
        raise _InvalidError(f"{opcode} names an operand that it is not given")
    args = [[operands[int(word[1:])] if word[0] == "%" else _Operand("n", word) for word in group] for group in groups]
    if mma := _MMA.fullmatch(opcode):
        return _mma(mma, args)
    if (load := _LDMATRIX.fullmatch(opcode)) and _counts(args) == [int(load[1]), 1]:
        call = f"ikun_sim_ldmatrix({load[1]}, {int(bool(load[2]))}, {_read(args[1], 'r')}, ikun_sim_words);"
        return _assigned(call, args[0], "r")
    if (copy := _COPY.fullmatch(opcode)) and _counts(args) in ([1] * 3, [1] * 4):
        size, sizes = _read(args[2], "n"), "{0} == 16" + " || {0} == 8 || {0} == 4" * (copy[1] == "a")
        call = f"ikun_sim_copy_async({_read(args[0], 'r')}, {_read(args[1], 'l')}, {size}, {_read(args[-1], 'rn')});"
        return f'static_assert({sizes.format(size)}, "{opcode} cannot copy that many bytes"); {call}'
    match opcode, _counts(args):
        case "cp.async.commit_group", []:
            return "ikun_sim_commit_copies();"
        case "cp.async.wait_group", [1]:
            return f"ikun_sim_await_copies({_read(args[0], 'n')});"
        case "cp.async.wait_all", []:
            return "ikun_sim_commit_copies(); ikun_sim_await_copies(0);"
        case "min.NaN.f32" | "max.NaN.f32", [1, 1, 1]:
            call = f"ikun_sim_extreme({int(opcode.startswith('max'))}, {_read(args[1] + args[2], 'f')})"
            return _assigned(f"ikun_sim_words[0] = {call};", args[0], "f")
        case "ex2.approx.ftz.f32", [1, 1]:
            return _assigned(f"ikun_sim_words[0] = ikun_sim_exp2({_read(args[1], 'f')});", args[0], "f")
    raise _InvalidError(f"the simulator does not know {opcode} with these operands")


def _mma(opcode: re.Match[str], args: list[list[_Operand]]) -> str:
    m, k, total, a, b = int(opcode[1]), int(opcode[2]), *opcode.groups()[2:]
    alike = _FAMILIES.get(a, a) == _FAMILIES.get(b, b) and (total == "s32") == (a in ("s8", "u8"))
    if not alike or f"{m}x{k}" not in _SHAPES.get(a, ()):
        raise _InvalidError(f"there is no {opcode[0]}")
    row_bytes, kind = k * (4 if a == "tf32" else 2 if a.endswith("16") else 1), "f" if total == "f32" else "r"
    if _counts(args) != [m // 4, m * row_bytes // 128, row_bytes // 16, m // 4]:
        raise _InvalidError(f"{opcode[0]} has the wrong number of registers")
    given = f"const unsigned ikun_sim_given[] = {{{_read(args[1] + args[2], 'r')}, {_read(args[3], kind)}}};"
    call = f"ikun_sim_mma({m}, {k}, {_FORMATS.index(a)}, {_FORMATS.index(b)}, ikun_sim_given, ikun_sim_words);"
    return _assigned(f"{given} {call}", args[0], kind)


def _counts(args: list[list[_Operand]]) -> list[int]:
    return list(map(len, args))


def _read(operands: list[_Operand], kinds: str) -> str:
    """Their bits, as arguments."""
    if any(each.constraint[0] == "=" or each.constraint[-1] not in kinds for each in operands):
        raise _InvalidError(f"an operand that is read needs the constraint {kinds[0]}")
    forms = {"n": "{}", "l": "(const char*){}", "r": "SIM_WORD({})", "f": "SIM_WORD({})"}
    return ", ".join(forms[each.constraint[-1]].format(each.code) for each in operands)


def _assigned(call: str, results: list[_Operand], kind: str) -> str:
    if any(each.constraint not in (f"={kind}", f"+{kind}") for each in results):
        raise _InvalidError(f"a result needs the constraint ={kind} or +{kind}")
    stores = (f"SIM_SET_WORD({each.code}, ikun_sim_words[{at}]);" for at, each in enumerate(results))
    return " ".join([f"unsigned ikun_sim_words[{len(results)}];", call, *stores])
