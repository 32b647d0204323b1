"""Puts the arguments of a call in a Formula, with their keywords, in the order of the function's parameters."""

import ast
from typing import NamedTuple

from ikun.model.language.spellings import (
    ALONG_LAST_AXIS,
    DTYPE_IS_NEXT,
    KEYWORDS,
    TAKE_DTYPE,
    TAKE_SEQUENCE,
    WITHOUT_EFFECT,
    instead,
)
from ikun.model.language.standard import standard_functions
from ikun.model.operators import OPERATORS


class Callee(NamedTuple):
    name: str  # as it is written
    operator: str  # the one that the name stands for, if any
    folds_all: bool = False  # the axis defaults to None
    receiver: ast.expr | None = None  # of a method
    is_certain: bool = True  # False where the graph may have a function of its own by this name

    @property
    def params(self) -> tuple[str, ...]:
        if self.operator:
            return OPERATORS[self.operator].params
        return ("f", "init", "x") if self.name == "reduce" else standard_functions().get(self.name, ())


class Arguments(NamedTuple):
    args: list[ast.expr | None]  # None is a gap
    keywords: dict[str, int]  # the parameters that were given by name, with their places
    settings: dict[str, bool]
    dtype: ast.expr | None
    axis: ast.expr | None  # for a function of `std` that works along the last
    keepdims: bool


class BadKeyword(Exception):
    def __init__(self, keyword: ast.keyword, message: str, mend: str | None = None) -> None:
        self.keyword, self.message, self.mend = keyword, message, mend


def _flag(keyword: ast.keyword) -> bool:
    if not isinstance(keyword.value, ast.Constant) or not isinstance(keyword.value.value, bool):
        raise BadKeyword(keyword, f"{keyword.arg} must be True or False")
    return keyword.value.value


def arranged(callee: Callee, at: ast.Call) -> Arguments:
    params, operator = callee.params, OPERATORS.get(callee.operator)
    given = dict(enumerate([callee.receiver, *at.args] if callee.receiver else at.args))
    signature = operator.signature if operator else f"{callee.name}({', '.join(params)})"
    usage = f"It is written {signature.replace('axis=0', 'axis=None') if callee.folds_all else signature}."
    keywords, settings, dtype = dict[str, int](), dict[str, bool](), None
    takes_axis, axis, keepdims = callee.name in ALONG_LAST_AXIS and callee.is_certain, None, False
    if takes_axis and len(given) == 2:
        axis = given.pop(1)
    if callee.operator in DTYPE_IS_NEXT and callee.is_certain and len(given) == len(params) + 1:
        dtype = given.pop(len(params))
    if callee.operator == "reshape":  # it takes tuples among its sizes, so `*` changes nothing
        given = {place: arg.value if place and isinstance(arg, ast.Starred) else arg for place, arg in given.items()}
    for keyword in at.keywords:
        name = keyword.arg or "**"
        param = name if name in params else KEYWORDS.get(name, name)
        if name == "associative" and callee.name in ("reduce", "scan"):
            settings[name] = _flag(keyword)
        elif name == "dtype" and callee.operator in TAKE_DTYPE and callee.is_certain:
            dtype = keyword.value
        elif name == "axis" and takes_axis and axis is None:
            axis = keyword.value
        elif name == "axis" and callee.name in ALONG_LAST_AXIS and ast.unparse(keyword.value) == "-1":
            pass
        elif name == "keepdims" and takes_axis and "softmax" not in callee.name:
            keepdims = _flag(keyword)
        elif param in params:
            if params.index(param) in given:
                raise BadKeyword(keyword, f"{callee.name} is given its argument '{param}' twice", usage)
            keywords[param], given[params.index(param)] = params.index(param), keyword.value
        elif not (name in WITHOUT_EFFECT.get(callee.operator, ()) and callee.is_certain):
            mend = " ".join(filter(None, [instead(name), usage if params else "Give the arguments in order."]))
            raise BadKeyword(keyword, f"{callee.name} takes no argument '{name}' here", mend)
    if callee.operator == "arange" and keywords.keys() == {"stop"} and 0 not in given:
        given, keywords = {0: given[1]}, {}
    for place in range(min(max(given, default=0), operator.required if operator else len(params))):
        if place not in given:
            raise BadKeyword(at.keywords[0], f"{callee.name} is not given its argument '{params[place]}'", usage)
    if callee.folds_all and given:
        given.setdefault(params.index("axis"), ast.copy_location(ast.Constant(None), at))
    if callee.operator in TAKE_SEQUENCE and callee.is_certain and isinstance(arrays := given.get(0), ast.List):
        given[0] = ast.copy_location(ast.Tuple(arrays.elts, ast.Load()), arrays)
    args = [given.get(place) for place in range(max(given, default=-1) + 1)]
    return Arguments(args, keywords, settings, dtype, axis, keepdims)
