"""One record for each kind of node. The palette, inspector, file checks, schema and reference derive from it."""

from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from typing import Any


class Family(StrEnum):
    VALUE = "Values"
    INTERFACE = "Inputs and outputs"
    OPERATOR = "Operators"
    ARRAY = "Arrays"
    FUNCTION = "Functions"
    CONTROL = "Control"
    CONTEXT = "Contexts"
    CONSTRAINT = "Constraints"
    RESOURCE = "Resources"
    SCHEDULE = "Schedules"


class Sort(Flag):
    """What travels on a wire. An output fits a port when `output & port.accepts`."""

    SCALAR = auto()  # also a tuple or a record
    ARRAY = auto()
    FUNCTION = auto()
    STRING = auto()
    CONTEXT = auto()
    CONSTRAINT = auto()
    EXPORT = auto()
    NOTHING = auto()  # a step that is there for its effect
    DATA = SCALAR | ARRAY
    VALUE = DATA | FUNCTION | STRING
    STEP = VALUE | NOTHING


class Form(StrEnum):
    """How a setting is written, and so which widget edits it."""

    INTEGER = "integer"
    COUNT = "count"  # an integer of at least 1
    FLOAT = "float"  # a number, "inf", "-inf" or "nan"
    BOOLEAN = "boolean"
    TEXT = "text"
    NAME = "name"  # text that is not empty
    NAMES = "names"  # a list of names
    TYPE = "type"
    OPERATOR = "operator"
    FORMULA = "formula"
    CHOICE = "choice"


@dataclass(frozen=True, slots=True)
class Port:
    name: str
    accepts: Sort = Sort.VALUE
    many: bool = False  # takes an ordered list of wires
    help: str = ""


@dataclass(frozen=True, slots=True)
class Setting:
    name: str
    form: Form
    default: Any  # what a new node starts with; for an optional setting, also what its absence means
    help: str = ""
    optional: bool = False
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    family: Family
    help: str
    ports: tuple[Port, ...] = ()
    settings: tuple[Setting, ...] = ()
    gives: Sort = Sort.VALUE
    through: str | None = None  # the port whose first wire a bypassed or dissolved node hands on

    def port(self, name: str) -> Port | None:
        return next((port for port in self.ports if port.name == name), None)

    def setting(self, name: str) -> Setting | None:
        return next((setting for setting in self.settings if setting.name == name), None)

    def defaults(self) -> dict[str, Any]:
        """The settings of a new node."""
        return {setting.name: setting.default for setting in self.settings if not setting.optional}


# Optional keys that any node, or the file itself, may carry beside its settings.
NODE_KEYS = {
    "pos": "Where the node stands on the canvas: [x, y].",
    "label": "The user's own title for the node.",
    "comment": "A note on the node.",
    "bypass": "True: the node hands on its main input unchanged.",
    "inline": "True: a constant that is drawn inside the port that it feeds.",
    "collapsed": "True: the node is drawn small.",
    "group": "The id of the group that the node is drawn in.",
    "reroutes": "Points that the wires into this node pass through.",
    "preview": "How the node's value is previewed.",
    "sample": "On an input: how its sample value is made.",
    "order": "On an input or output: its place in emitted signatures. Those without one follow, by name.",
    "forward": "In a derived backward graph: the ids of the forward graph's nodes that the node comes from.",
}
GRAPH_KEYS = {
    "$schema": "Where the JSON Schema of the file is.",
    "name": "The kernel's name.",
    "description": "What the graph computes.",
    "types": 'The choices of each type variable, as in {"T": ["bf16", "f32"]}. The editor shows the first.',
    "frames": "Comment frames on the canvas.",
    "samples": "Sample sizes and other settings that the sample inputs share.",
    "source": "The Python code that the graph was imported from: its `name`, and its `file` or its `code`.",
}

EFFECTS = ("Pure", "ReadOnly", "WriteOnly", "ReadWrite", "Panic", "Diverge")
OWNERSHIPS = ("Borrowed", "Shared", "Owned", "Linear")
COMBINES = ("set", "add", "min", "max", "bit_and", "bit_or", "bit_xor")
LANGUAGES = ("c", "cuda", "metal")

KINDS: dict[str, Kind] = {}


def _kind(
    name: str, family: Family, help: str, *parts: Port | Setting, gives: Sort = Sort.VALUE, through: str | None = None
) -> None:
    ports = tuple(part for part in parts if isinstance(part, Port))
    settings = tuple(part for part in parts if isinstance(part, Setting))
    KINDS[name] = Kind(name, family, help, ports, settings, gives, through)


_ASSOCIATIVE = Setting(
    "associative", Form.BOOLEAN, False, "A promise that the function is associative, so it may run in parallel.", True
)
_MAP_PORTS = (
    Port("f", Sort.FUNCTION, help="The function, with one parameter for each array."),
    Port("x", Sort.ARRAY, many=True, help="Arrays of one length."),
)

# fmt: off
_kind("Constant", Family.VALUE, "A whole number. It takes the type of what it meets; left alone it is i32.",
      Setting("value", Form.INTEGER, 0), gives=Sort.SCALAR)
_kind("FloatConstant", Family.VALUE, "A float. It takes the float type of what it meets; left alone it is f32.",
      Setting("value", Form.FLOAT, 0.0, 'A number, "inf", "-inf" or "nan".'), gives=Sort.SCALAR)
_kind("BooleanConstant", Family.VALUE, "True or false.", Setting("value", Form.BOOLEAN, True), gives=Sort.SCALAR)
_kind("StringConstant", Family.VALUE, "Text for use while compiling: a field, a stage's name or a Trap's message.",
      Setting("value", Form.TEXT, ""), gives=Sort.STRING)

_kind("Symbol", Family.INTERFACE,
      "With a type, an input of the kernel. Without one, the nearest enclosing Lambda's parameter of that name, "
      "else the input, size, type variable, operator or std function of that name.",
      Setting("name", Form.NAME, "x"),
      Setting("type", Form.TYPE, None, "Such as f32, f16[rows, 4], T[..., d] or {x: f32, y: f32}[n].", optional=True))
_kind("Export", Family.INTERFACE,
      "An output of the kernel. Inside a Module, or with a function as its body, a definition for Import.",
      Setting("name", Form.NAME, "out"), Port("body"), gives=Sort.EXPORT, through="body")
_kind("Module", Family.INTERFACE, "A named set of Exports, which Import reaches from this file.",
      Setting("name", Form.NAME, "module"), Port("items", Sort.EXPORT, many=True), gives=Sort.NOTHING)
_kind("Import", Family.INTERFACE,
      "An Export of the Module of that name in this file, else of the file MODULE.ikun.json beside this one, else of "
      "the bundled library of that name. It captures nothing from where it is used.",
      Setting("module", Form.NAME, "std"), Setting("symbol", Form.NAME, "softmax"))

_kind("Formula", Family.OPERATOR,
      "Nodes written as a Python expression, which is read and never executed. Each free name is a port.",
      Setting("text", Form.FORMULA, "x"))
_kind("Extension", Family.OPERATOR, "An operator. With no argument wired, the operator itself as a function.",
      Setting("name", Form.OPERATOR, "add"), _ASSOCIATIVE, Port("args", many=True), through="args")
_kind("CrossLangCall", Family.OPERATOR,
      "Calls a scalar function written in C, CUDA or Metal. Building the graph then needs the user's consent.",
      Setting("language", Form.CHOICE, "c", "c serves every target; the others only their own.", choices=LANGUAGES),
      Setting("module_path", Form.TEXT, "", "The source file, beside the graph. Empty: a built-in function."),
      Setting("function_name", Form.NAME, "cbrtf"), Setting("type", Form.TYPE, "f32", "The scalar type of the result."),
      Port("args", Sort.SCALAR, many=True), gives=Sort.SCALAR, through="args")

_kind("Map", Family.ARRAY, "Applies f to each element along the first axis. The elements of a matrix are its rows.",
      *_MAP_PORTS, gives=Sort.ARRAY, through="x")
_kind("Filter", Family.ARRAY, "The elements for which f holds, in order. Its size is known only at run time.",
      Port("f", Sort.FUNCTION, help="A function from an element to a bool."), Port("x", Sort.ARRAY),
      gives=Sort.ARRAY, through="x")
_kind("Reduce", Family.ARRAY,
      "The left fold f(f(init, x[0]), x[1])... along the first axis. It runs in parallel when f is associative.",
      _ASSOCIATIVE, Port("f", Sort.FUNCTION, help="A function of the accumulator and an element."),
      Port("init", Sort.DATA, help="The start. It counts exactly once and need not be neutral."), Port("x", Sort.ARRAY),
      gives=Sort.DATA, through="x")

_kind("Lambda", Family.FUNCTION, "A function. In its body, a Symbol with a parameter's name reads that parameter.",
      Setting("params", Form.NAMES, ["v"]), Port("body"), gives=Sort.FUNCTION)
_kind("Apply", Family.FUNCTION, "Calls a function. The arguments are evaluated first.",
      Port("func", Sort.FUNCTION), Port("args", many=True), through="args")
_kind("Closure", Family.FUNCTION, "The function body, with its first parameters bound to the captures.",
      Port("body", Sort.FUNCTION), Port("captures", many=True), gives=Sort.FUNCTION, through="body")
_kind("Compose", Family.FUNCTION, "The function that applies g, and then f to the result.",
      Port("f", Sort.FUNCTION), Port("g", Sort.FUNCTION), gives=Sort.FUNCTION, through="g")
_kind("Return", Family.FUNCTION,
      "Leaves the enclosing Lambda with a value. It stands last, or as an arm of a Choice that is a Seq's item.",
      Port("value"), through="value")

_kind("Choice", Family.CONTROL,
      "Evaluates only the chosen arm, so it can guard an index or a division. With an array as the condition, it "
      "selects element by element and guards nothing.",
      Port("cond", Sort.DATA), Port("then", Sort.STEP), Port("else", Sort.STEP), gives=Sort.STEP, through="then")
_kind("Reg", Family.CONTROL,
      "A register. Inside the Repeat that updates it, the current value. Anywhere else, its value, with the wish "
      "that it be computed once and held in registers.",
      Port("value", Sort.DATA, help="The value before the first round."), gives=Sort.DATA, through="value")
_kind("StateUpdate", Family.CONTROL,
      "On a Reg, its value in the next round. On get_index(array, indices...), a new array with those elements "
      "replaced or combined; an array of indices needs an AtomicConstraint.",
      Setting("combine", Form.CHOICE, "set", "How the value meets the old one.", optional=True, choices=COMBINES),
      Port("target", Sort.DATA, help="A Reg, or a get_index."), Port("value", Sort.DATA), gives=Sort.DATA)
_kind("Repeat", Family.CONTROL,
      "A loop. All updates of a round read the old values and commit together. It yields the final value, or a tuple "
      "of them in the body's order.",
      Port("count", Sort.SCALAR, help="An integer: that many rounds. A bool: while it holds."),
      Port("body", Sort.DATA, help="A StateUpdate of a Reg, or a Seq of them."), gives=Sort.DATA)
_kind("Seq", Family.CONTROL,
      "Evaluates every item in order and yields the last. Empty, it is the missing arm of a Choice in a Seq.",
      Port("items", Sort.STEP, many=True), gives=Sort.STEP)
_kind("Trap", Family.CONTROL, "Stops the run with a message. It fits any type.",
      Port("body", Sort.STRING, help="The message."), gives=Sort.STEP)
_kind("Meta", Family.CONTROL, "Evaluated while compiling, arrays too. It cannot depend on an input.",
      Port("body"), through="body")

_kind("WithContext", Family.CONTEXT,
      "Says where the body runs, upstream as far as inputs and other WithContexts. It changes no value.",
      Port("context", Sort.CONTEXT), Port("body"), through="body")
for _name, _help in {
    "GpuContext": "On the device: the default.",
    "CpuContext": "On the host, as C++ beside the kernels, with the transfers inserted.",
    "AsyncContext": "On a stream or command buffer of its own, joined at first use.",
    "SpatialContext": "As one launch with its stages on chip; an error if that cannot be.",
    "ComptimeContext": "While compiling, as Meta.",
    "ResourceContext": "Scratch memory made inside is released at its end.",
    "SafeContext": "With checks: integer overflow, a cast that does not fit, or a new NaN or infinity stops the run.",
}.items():
    _kind(_name, Family.CONTEXT, _help, gives=Sort.CONTEXT)

_kind("WithConstraint", Family.CONSTRAINT, "The body, checked against the constraint.",
      Port("body"), Port("constraint", Sort.CONSTRAINT), through="body")
_kind("TypeConstraint", Family.CONSTRAINT, "The body has this type; a literal takes it.",
      Setting("type", Form.TYPE, "f32"), gives=Sort.CONSTRAINT)
_kind("EffectConstraint", Family.CONSTRAINT,
      "The body has at most this effect: Pure < ReadOnly (indexes an array), WriteOnly (scatters with set) < "
      "ReadWrite (both; combines; calls foreign code) < Panic (Trap) < Diverge (a while loop).",
      Setting("effect", Form.CHOICE, "Pure", choices=EFFECTS), gives=Sort.CONSTRAINT)
_kind("OwnershipConstraint", Family.CONSTRAINT,
      "On an input. Borrowed and Shared: never written. Owned: the output of the same name is stored in its buffer. "
      "Linear: Owned, and on exactly one wire.",
      Setting("ownership", Form.CHOICE, "Owned", choices=OWNERSHIPS), gives=Sort.CONSTRAINT)
_kind("AtomicConstraint", Family.CONSTRAINT,
      "The scatter in the body may collide. set then keeps one of the values, and float sums come in any order.",
      gives=Sort.CONSTRAINT)

_kind("ResourceClone", Family.RESOURCE, "The same array with one more reference. Nothing is copied.",
      Port("target", Sort.ARRAY), gives=Sort.ARRAY, through="target")
_kind("ResourceDrop", Family.RESOURCE, "Gives up a reference to an array. After the last, its memory is reused.",
      Port("target", Sort.ARRAY), gives=Sort.NOTHING)
_kind("LifeCycle", Family.RESOURCE, "The value of setup; cleanup happens after its last use.",
      Port("setup"), Port("cleanup", Sort.STEP), through="setup")

_kind("Pipe", Family.SCHEDULE,
      "A named stage: the body is stored, and nothing fuses across it. At the top level that is device memory and a "
      "kernel of that name; inside a Map or a SpatialContext, shared memory where it fits.",
      Port("body", Sort.DATA), Port("metadata", Sort.STRING, help="The stage's name."), gives=Sort.DATA, through="body")
for _name, _help in {
    "SoALayout": "Stores an array of records as one buffer for each field.",
    "AoSLayout": "Stores an array of records interleaved: the default.",
}.items():
    _kind(_name, Family.SCHEDULE, _help, Port("x", Sort.ARRAY), gives=Sort.ARRAY, through="x")
for _name, _setting in {
    "Tiled": Setting("size", Form.COUNT, 256, "The elements in a tile."),
    "Unrolled": Setting("factor", Form.COUNT, 4, "The rounds in one pass of the loop."),
    "Vectorized": Setting("width", Form.COUNT, 4, "The elements in one load or store."),
}.items():
    _kind(_name, Family.SCHEDULE, f"Sets the {_setting.name} with which the loop that computes x is {_name.lower()}.",
          _setting, Port("x", Sort.DATA), gives=Sort.DATA, through="x")
    _kind(f"{_name}Map", Family.SCHEDULE, f"A Map under {_name}.", _setting, *_MAP_PORTS, gives=Sort.ARRAY, through="x")
_kind("Scheduled", Family.SCHEDULE,
      "Gives the GPU kernel that computes x one of the scheduler's candidates, wherever that applies.",
      Setting("candidate", Form.NAME, "map", "Its name, as the Schedule view lists it."),
      Port("x", Sort.DATA), gives=Sort.DATA, through="x")
for _name, _under in {"SoAMap": "SoALayout", "GpuMap": "GpuContext", "CpuMap": "CpuContext"}.items():
    _kind(_name, Family.SCHEDULE, f"A Map under {_under}.", *_MAP_PORTS, gives=Sort.ARRAY, through="x")
# fmt: on
