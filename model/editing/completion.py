"""The words that may come next in a Formula."""

import re

from ikun.model.document.graph import Graph
from ikun.model.document.type_variables import choices
from ikun.model.editing.edit import parameters, text_of
from ikun.model.formula import COMBINATORS
from ikun.model.formula.calls import Callee
from ikun.model.language.spellings import ATTRIBUTES, CONSTANTS, METHODS, NUMPY, TAKE_DTYPE
from ikun.model.language.standard import standard_functions
from ikun.model.operators import OPERATORS

_WORDS = (*COMBINATORS, "lambda", "else", "inf", "nan", "True", "False", "None", "np")
_NAME = r"[^\W\d]\w*"


def completions(graph: Graph, text: str, before: str, word: str) -> list[str]:
    """All that `word`, which is being typed in `text` after `before`, could become. A keyword ends with `=`."""
    symbols = [node for node in graph.nodes() if node.kind == "Symbol"]
    if re.search(r"(?<![\w.])np\.$", before[-8:]):
        return sorted([*NUMPY, *CONSTANTS])
    if before.endswith("."):
        fields = {field for node in symbols for field in re.findall(rf"({_NAME})\s*:", text_of(node, "type")[:1000])}
        return [*sorted(fields), *sorted({*ATTRIBUTES, *METHODS} - fields)]
    known = {text_of(node, "name") for node in symbols}
    known.update(choices(graph))
    known.update(name for node in graph.nodes() for name in parameters(node))
    known.update(set(re.findall(rf"(?<![\w.])({_NAME})\b(?!=[^=])", text)) - {word})
    return [*_keywords(before), *sorted(known.union(OPERATORS, standard_functions(), _WORDS))]


def _keywords(before: str) -> list[str]:
    """Those of the call whose bracket is open, if an argument after the first starts here."""
    opened = []
    for place, letter in enumerate(before):
        if letter in "([{":
            opened.append(place)
        elif letter in ")]}" and opened:
            opened.pop()
    if not opened or not before.rstrip().endswith((",", "(")):
        return []
    called = re.search(rf"(\bnp\.|\.)?({_NAME})\($", before[max(opened[-1] - 40, 0) : opened[-1] + 1])
    if not called:
        return []
    prefix, name = called.groups()
    operator = (NUMPY if prefix == "np." else METHODS).get(name, "") if prefix else name * (name in OPERATORS)
    params = Callee(name, operator).params[1:]
    extras = ["associative"] * (name in ("reduce", "scan")) + ["dtype"] * (operator in TAKE_DTYPE)
    return [f"{param}=" for param in (*params, *extras)]
