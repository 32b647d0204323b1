"""Puts the engine's checks into a kernel's LLVM text: a call before each access, with its line of the source."""

import re
from collections.abc import Iterator

from ikun.runtime.simulator.contraction import contracted
from ikun.runtime.toolchain import CompileError

DEVICE, SHARED, READ_ONLY = range(3)  # the engine's Space
PADDING = 4096  # after each shared array, so that a small overrun does not land in the next

_NAME = r'@(?:[\w.$]+|"[^"]*")'
_POINTER = r"ptr (?:align \d+ )?(?P<pointer>%\d+|" + _NAME + r"|null|\w+ [\w ,()]*\(.*\))"
_ORDER = r'(?: syncscope\("\w+"\))?(?: (?:monotonic|acquire|release|acq_rel|seq_cst))*, align (?P<align>\d+)'
_TYPE = r"(?P<type><[^>]*>|\[.*?\](?=,? [^\]])|\{.*?\}|[%\w.]+|%\"[^\"]*\")"
_LOAD = re.compile(rf"load (?P<atomic>(?:atomic |volatile )*){_TYPE}, {_POINTER}{_ORDER}")
_STORE = re.compile(rf"store (?P<atomic>(?:atomic |volatile )*){_TYPE} .*?, {_POINTER}{_ORDER}$")
_UPDATE = re.compile(rf"(?:atomicrmw (?:volatile )?\w+|cmpxchg(?: weak| volatile)*) {_POINTER}, {_TYPE} .*?{_ORDER}$")
_BULK = re.compile(r"call void @llvm\.mem(\w+?)\.[^(]*\((.*), i64 (\S+), i1 (\w+)\)")
_BULK_POINTER = re.compile(r"ptr (?:align (\d+) )?(.*)")
_GEP_BASE = re.compile(r"getelementptr .*?, ptr (%\d+),|bitcast ptr (%\d+) ")
_GLOBAL = re.compile(rf"^({_NAME}) = ([^\n]*?)\b(global|constant) ([^\n]*), align (\d+)$", re.M)
_FUNCTION = re.compile(r"\n(define .*\{)\n((?:[^}\n].*\n|\n)*+)\}")
# A line of a body: its text without metadata, which has a result, an operation and its opcode; then its location.
_INSTRUCTION = re.compile(r"^( *(?:(%\d+) = )?((\w*)[^!\n]*))(?:$|(?:, )(?:!dbg !(\d+))?.*)", re.M)
_ACCESSING = frozenset({"load", "store", "atomicrmw", "cmpxchg", "call"})
_TRAP = re.compile(r"call void @llvm\.(?:ubsan)?trap\((?:i8 (\d+))?\)")
_ATTACHMENT = re.compile(r" ![\w.]+ !\d+")
_SIZES = {"i1": 1, "i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "double": 8, "ptr": 8}

_HOOKS = ("read", "write", "atomic_read", "atomic_write", "atomic_update")
_DECLARATIONS = "".join(f"declare void @ikun_sim_{hook}(ptr, i64, i32, i32)\n" for hook in _HOOKS) + (
    "declare void @ikun_sim_trap(i32, i32)\n@ikun_sim_line = external global i32\n"
)
_REMAINDER = re.compile(r"srem (i\d+) (\S+), (\S+)")
_CHECK_SIGNS = """define internal void @ikun_sim_check_signs(i1 %negative, i32 %line) {
  br i1 %negative, label %undefined, label %defined
undefined:
  call void @ikun_sim_trap(i32 254, i32 %line)
  br label %defined
defined:
  ret void
}"""


def instrument(module: str) -> str:
    """`module` is Clang's unoptimised output with line tables, for a source read from standard input."""
    code, _, metadata = module.partition("\n!")
    lines = dict(re.findall(r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", metadata, re.M))
    own_files = set(re.findall(r'^!(\d+) = !DIFile\(filename: "<stdin>"', metadata, re.M))
    own_functions = {
        number: line
        for number, name, file, line in re.findall(
            r'^!(\d+) = distinct !DISubprogram\(name: "([^"]*)".*? file: !(\d+), line: (\d+)', metadata, re.M
        )
        if file in own_files and not name.startswith("ikun_sim_")
    }

    checks_signs = "@ikun_sim_no_negative_remainders(" in code

    def instrumented(function: re.Match[str]) -> str:
        head, body = function.groups()
        number = re.search(r"!dbg !(\d+)", head)
        own_line = own_functions.get(number[1]) if number else None
        if own_line:
            _refuse_generic_pointers(head, body, own_line)
        checked = _checked_body(_one_address_space(body), lines if own_line else {}, checks_signs)
        return "\n".join(["", head, *checked, "}"])

    statics: list[str] = []
    variables, define, functions = code.partition("\ndefine ")
    code = _GLOBAL.sub(lambda match: _registered(match, statics), variables) + define + functions
    code = _ATTACHMENT.sub("", _one_address_space(_FUNCTION.sub(instrumented, code))).replace(" spir_kernel ", " ")
    return "\n".join([contracted(code), _DECLARATIONS, _CHECK_SIGNS, *_statics_table(statics), ""])


def _one_address_space(text: str) -> str:
    return re.sub(r" addrspace\(\d\)", "", text).replace("addrspacecast", "bitcast")


def _refuse_generic_pointers(head: str, body: str, line: str) -> None:
    """OpenCL gives a pointer with no address space a generic one. Metal has none, except for `this`."""
    is_member = bool(re.search(r"@_ZNK?U", head))
    if body.count("= alloca ptr addrspace(4)") > is_member or re.search(r"addrspace\(4\)[^@(]*(\(\d+\) )?@", head):
        raise CompileError(f"line {line}: error: a pointer or reference in this function has no address space")


def _size(type_: str) -> str:
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type_):
        return str(int(vector[1]) * _SIZES[vector[2]])
    return str(_SIZES.get(type_) or f"ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)")


def _checked_body(body: str, lines: dict[str, str], checks_signs: bool) -> Iterator[str]:
    """A header's function has no `lines`: the engine then takes the line that called it."""
    private: set[str] = set()  # pointers into the thread's own variables
    for text, result, operation, opcode, location in _INSTRUCTION.findall(body):
        if opcode == "alloca":
            private.add(result)
        elif opcode in ("getelementptr", "bitcast"):
            if (base := _GEP_BASE.match(operation)) and (base[1] or base[2]) in private:
                private.add(result)
        elif opcode == "srem" and checks_signs and (remainder := _REMAINDER.match(operation)):
            type_, dividend, divisor = remainder.groups()
            yield f"  %signs{result[1:]} = or {type_} {dividend}, {divisor}"
            yield f"  %negative{result[1:]} = icmp slt {type_} %signs{result[1:]}, 0"
            yield f"  call void @ikun_sim_check_signs(i1 %negative{result[1:]}, i32 {lines.get(location, '0')})"
        elif opcode in _ACCESSING and operation.rpartition(", align")[0].rpartition(", ptr ")[2] not in private:
            line = lines.get(location, "0")
            if opcode == "call" and (trap := _TRAP.match(operation)):
                text = f"  call void @ikun_sim_trap(i32 {trap[1] or 255}, i32 {line})"
            for hook, pointer, size, alignment in _accesses(opcode, operation):
                if pointer not in private and "@ikun_sim_" not in pointer and "@__const." not in pointer:
                    yield f"  call void @ikun_sim_{hook}(ptr {pointer}, i64 {size}, i32 {alignment}, i32 {line})"
            if opcode == "call" and line != "0" and "@llvm." not in operation:
                yield f"  store i32 {line}, ptr @ikun_sim_line"
        yield text


def _accesses(opcode: str, operation: str) -> Iterator[tuple[str, str, str, str]]:
    """The hook, pointer, size and alignment of each access that one instruction makes."""
    if opcode != "call":
        access = {"load": _LOAD, "store": _STORE}.get(opcode, _UPDATE).match(operation)
        if not access:
            raise CompileError(f"the simulator cannot check this access: {operation}")
        hook = {"load": "read", "store": "write"}.get(opcode, "update")
        atomic = "atomic_" if access.groupdict().get("atomic", True) else ""
        yield atomic + hook, access["pointer"], _size(access["type"]), access["align"]
    elif bulk := _BULK.match(operation):
        _, operands, size, volatile = bulk.groups()
        for hook, operand in reversed(list(zip(("write", "read"), _split_operands(operands)))):
            if pointer := _BULK_POINTER.match(operand):
                yield ("atomic_" if volatile == "true" else "") + hook, pointer[2], size, pointer[1] or "1"


def _split_operands(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(r"[(\[{<]|[)\]}>]|, ", text):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        if token[0] == ", " and not depth:
            parts.append(text[start : token.start()])
            start = token.end()
    return [*parts, text[start:]]


def _registered(variable: re.Match[str], statics: list[str]) -> str:
    """Notes a static variable in `statics`, and returns its definition, padded if it is shared."""
    name, linkage, kind, definition, alignment = variable.groups()
    if "external" in linkage or re.match(r"@(\.src|\d|__const\.)", name):
        return variable[0]
    type_ = _leading_type(definition)
    space = SHARED if "addrspace(3)" in linkage or "ikun_shared" in definition else DEVICE
    space = READ_ONLY if kind == "constant" else space
    label = f"@ikun_sim_name{len(statics)}"
    text = re.sub(r"\W", "_", _source_name(name))
    statics.append(f"{{ptr {name}, i64 {_size(type_)}, ptr {label}, i32 {space}, i32 {alignment}}}")
    padded = f"{name} = internal global {{{type_}, [{PADDING} x i8]}} zeroinitializer, align 256"
    return (
        f'{padded if space == SHARED else variable[0]}\n{label} = private constant [{len(text) + 1} x i8] c"{text}\\00"'
    )


def _leading_type(definition: str) -> str:
    depth = 0
    for token in re.finditer(r'"[^"]*"|[\[{<]|[\]}>]| ', definition):
        depth += (token[0] in "[{<") - (token[0] in "]}>")
        if token[0] == " " and not depth:
            return definition[: token.start()]
    return definition


def _source_name(symbol: str) -> str:
    """`tile` from `@_ZZ6kernelE4tile`: a mangled name ends with the variable's, after its length."""
    for found in re.finditer(r"(?<=[EL])(\d+)(?=(\w+))", symbol):
        length, rest = int(found[1]), found[2]
        if len(rest) >= length and re.fullmatch(r"(_+\d+_?)?", rest[length:]):
            return rest[:length]
    return symbol[1:]


def _statics_table(statics: list[str]) -> Iterator[str]:
    yield "%ikun_sim_span = type {ptr, i64, ptr, i32, i32}"
    spans = ", ".join(f"%ikun_sim_span {span}" for span in [*statics, "zeroinitializer"])
    yield f"@ikun_sim_statics = constant [{len(statics) + 1} x %ikun_sim_span] [{spans}]"
