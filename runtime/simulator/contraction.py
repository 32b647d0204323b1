"""Fuses multiplications with sums in a kernel's LLVM text, wherever Clang has marked that a GPU's compiler may."""

import re
from collections import Counter

_FUNCTION = re.compile(r"(?<=\n)define .*\{\n(?:[^}\n].*\n|\n)*+\}")
_ARITHMETIC = re.compile(
    r"^  (?P<result>%\d+) = (?P<opcode>fmul|fadd|fsub|fneg) contract (?P<type>float|double) "
    r"(?P<left>[^,\s]+)(?:, (?P<right>[^,!\s]+))?",
    re.M,
)
_STORE = re.compile(r"^  store (?:float|double) (\S+), ptr (%\d+),", re.M)
_LOAD = re.compile(r"^  (%\d+) = load (?:float|double), ptr (%\d+),", re.M)
_INTRINSICS = {"float": "@llvm.fma.f32", "double": "@llvm.fma.f64"}


def contracted(code: str) -> str:
    """`code` is unoptimised, so a product is followed through variables that are set once, but no further."""
    code = re.sub(r"^declare \w+ @llvm\.fma\.f(32|64)\(.*", "", code, flags=re.M)
    code = re.sub(r"(call [\w ]+ @llvm\.)fmuladd(?=\.f(32|64)\()", r"\1fma", _FUNCTION.sub(_function, code))
    return code + "".join(f"\ndeclare {each} {name}({each}, {each}, {each})" for each, name in _INTRINSICS.items())


def _function(function: re.Match[str]) -> str:
    text = function[0]
    if " fmul contract " not in text:
        return text
    scalars = set(re.findall(r"(%\d+) = alloca (?:float|double),", text))
    stores = [(value, variable) for value, variable in _STORE.findall(text) if variable in scalars]
    loads = _LOAD.findall(text)
    other_uses = Counter(re.findall(r"ptr (?:[a-z]\S* |\d+ )*(%\d+)", text)) - Counter(each for _, each in loads)
    held = {variable: value for value, variable in stores if other_uses[variable] == 1}
    sources = {result: held[variable] for result, variable in loads if variable in held}
    arithmetic = {found["result"]: found for found in _ARITHMETIC.finditer(text)}

    def fused(total: re.Match[str]) -> str:
        result, opcode, type_ = total["result"], total["opcode"], total["type"]
        for side, other in (("left", "right"), ("right", "left")) if opcode in ("fadd", "fsub") else ():
            value, negated = total[side], opcode == "fsub" and side == "right"
            while value in sources or (value in arithmetic and arithmetic[value]["opcode"] == "fneg"):
                value, negated = (
                    (sources[value], negated) if value in sources else (arithmetic[value]["left"], not negated)
                )
            if (product := arithmetic.get(value)) and product["opcode"] == "fmul":
                signs = negated, opcode == "fsub" and other == "right"
                factor, addend = (f"%{role}{result[1:]}" for role in ("factor", "addend"))
                signed = [
                    f"  {name} = fmul {type_} {operand}, {-1.0 if negative else 1.0}\n"
                    for name, operand, negative in zip((factor, addend), (product["left"], total[other]), signs)
                ]
                operands = ", ".join(f"{type_} {each}" for each in (factor, product["right"], addend))
                return f"{''.join(signed)}  {result} = call {type_} {_INTRINSICS[type_]}({operands})"
        return total[0]

    return _ARITHMETIC.sub(fused, text)
