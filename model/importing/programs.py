"""Runs the user's code: to import it, or to compare a graph with it. The caller has their consent."""

import ast
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError, RunError, did_you_mean
from ikun.model.importing.numpy_code.tracing import called, input_types, trace
from ikun.model.importing.origin import name_of
from ikun.model.importing.places import located
from ikun.model.importing.recording import output_names
from ikun.model.importing.source import CONSTRUCTOR_ARGUMENTS, EXAMPLES, Source, definitions
from ikun.model.language.types import Type, parse_type
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import inputs_of

_MODULE = "__imported__"
_USUAL_NAMES = {
    "np": "numpy",
    "math": "math",
    "ikun": "ikun",
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
}


def from_torch(
    code: Any, example_args: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> tuple[Graph, dict[str, Any]]:
    """The graph of a PyTorch module or function, and a tensor for each of the graph's inputs, by name.

    The examples give the types, and may be on the `meta` device. Raises GraphError.
    """
    if not callable(code) or isinstance(code, type):
        raise GraphError(f"ikun.from_torch takes a function or an instance of a torch.nn.Module, not {code!r:.60}")
    from ikun.model.importing.torch_code.importing import imported

    args = example_args if isinstance(example_args, list | tuple) else (example_args,)
    return imported(code, args, example_kwargs or {}, {})


def import_source(source: Source, types: Mapping[str, str], sizes: Mapping[str, int]) -> Graph:
    """`types` has those of the inputs, and `sizes` examples of their sizes."""
    with _loaded(source) as (code, namespace):
        if not _uses_torch(code, namespace):
            graph = trace(code, **types)
            graph.data |= {"samples": {"sizes": dict(sizes)}} if sizes else {}
        else:
            from ikun.model.importing.torch_code import examples
            from ikun.model.importing.torch_code.importing import imported, signature_of

            if EXAMPLES in namespace and not types:
                graph, _ = imported(code, _examples(namespace), {}, {})
            else:
                types = input_types(name_of(code), signature_of(code), types)
                written = {name: _sizes(parse_type(text)) for name, text in types.items()}
                graph, _ = imported(code, (), examples.examples_for(code, types, sizes), written)
    graph.data["source"] = source.as_json()
    return graph


def function_of(source: Source, graph: Graph) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """The code as a function from the graph's inputs to its outputs, both NumPy's arrays by name.

    It leaves the arrays alone, and raises RunError if the code fails. Raises GraphError if the code does not load.
    """
    with _loaded(source) as (code, namespace):
        run = partial(_run_numpy, code)
        if _uses_torch(code, namespace):
            from ikun.model.importing.torch_code import examples

            run = partial(examples.run, code, _examples(namespace) if EXAMPLES in namespace else ())
    outputs = [str(node.data.get("name")) for node in graph.nodes() if node.kind == "Export"]

    def call(inputs: Mapping[str, Any]) -> dict[str, Any]:
        unused = Samples(graph).arguments(inputs_of(graph).keys() - inputs.keys())  # the code still takes them
        try:
            results, after = run({**unused, **inputs})
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise RunError(str(located(error))) from None
        if len(results) == len(outputs) == 1:
            return {outputs[0]: next(iter(results.values()))}
        return {name: value for name, value in (after | results).items() if name in outputs}

    return call


def _run_numpy(code: Any, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The results, and the inputs as the code left them."""
    arrays = {name: np.array(inputs[name])[()] for name in inspect.signature(code).parameters if name in inputs}
    with np.errstate(all="ignore"):
        results = output_names(called(code, arrays))
    return {name: np.asarray(value) for name, value in results.items()}, arrays


def _sizes(type: Type) -> list[str]:
    return [str(Type(type.element, (size,))).partition("[")[2][:-1] for size in type.sizes]


def _examples(namespace: Mapping[str, Any]) -> tuple[Any, ...]:
    with sys.modules["torch"].device("meta"):  # they may be gigabytes
        return tuple(namespace[EXAMPLES]())


def _uses_torch(code: Any, namespace: Mapping[str, Any]) -> bool:
    """A function that names neither library only calls methods. It is PyTorch's if the file has PyTorch."""

    def libraries(values: Any) -> set[str]:
        names = (each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", "") for each in values)
        return {str(name).partition(".")[0] for name in names}

    if isinstance(code, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return True
    own = libraries(map(namespace.get, getattr(getattr(code, "__code__", None), "co_names", ())))
    return "torch" in (own if own & {"torch", "numpy", "ikun"} else libraries(namespace.values()))


@contextmanager
def _loaded(source: Source) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The function or module that a Source names, and the namespace that it is in."""
    tree, module = source.tree(), ModuleType(_MODULE)
    namespace, folder = vars(module), [str(source.file.parent)] if source.file else []
    before = set(sys.modules)
    sys.path[:0], sys.modules[_MODULE] = folder, module
    lines = source.text().splitlines(keepends=True)
    linecache.cache[source.label] = (0, None, lines, source.label)  # for names and messages
    try:
        if source.file:
            namespace["__file__"] = source.label
        else:  # a pasted function comes without its imports
            used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            namespace |= {name: import_module(library) for name, library in _USUAL_NAMES.items() if name in used}
        exec(compile(tree, source.label, "exec", dont_inherit=True), namespace)
        yield _named(source, namespace), namespace
    except GraphError:
        raise
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        fault = located(error)
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            fault = GraphError(f"{source.label} needs PyTorch. Install it with: pip install 'ikun-studio[torch]'")
        raise fault from None
    finally:
        for each in folder:
            sys.path.remove(each)
        # The user's own modules are read again next time, since they may have been edited.
        for name in {_MODULE, *(sys.modules.keys() - before)}:
            if name == _MODULE or str(getattr(sys.modules[name], "__file__", "")) in (
                os.path.join(each, f"{name}.py") for each in folder
            ):
                sys.modules.pop(name, None)
        linecache.cache.pop(source.label, None)


def _named(source: Source, namespace: dict[str, Any]) -> Any:
    if source.name.isidentifier() and source.name not in namespace:
        known = [each.stem for each in definitions(source.tree())]
        mend = (
            f"Did you mean '{near}'?"
            if (near := did_you_mean(source.name, known))
            else f"It has {', '.join(known) or 'no function'}."
        )
        raise GraphError(f"{source.label} has no '{source.name}'. {mend}")
    try:
        expression = compile(source.name, "<the name>", "eval")
    except SyntaxError:
        raise GraphError(f"'{source.name}' is not a name, or a call such as Block(64, 4)") from None
    try:
        code = eval(expression, namespace)
    except NameError as error:
        if error.name not in expression.co_names:
            raise
        raise GraphError(f"in {source.name}, put a value in place of {error.name}") from None
    if isinstance(code, type):
        arguments = namespace[CONSTRUCTOR_ARGUMENTS]() if CONSTRUCTOR_ARGUMENTS in namespace else ()
        try:
            (signature := inspect.signature(code)).bind(*arguments)
        except TypeError:
            call = f"{source.name}({', '.join(signature.parameters)})"
            raise GraphError(
                f"{source.name} is a class that takes arguments. Give them with its name: {call}"
            ) from None
        code = code(*arguments)
    if not callable(code):
        raise GraphError(f"{source.name} is a {type(code).__name__}, not a function or a module")
    return code
