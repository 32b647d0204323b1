"""Makes an input of a picture or an array file."""

import keyword
import re
from pathlib import Path

from ikun.model.document.graph import Node
from ikun.model.editing.arrange import keep_clear
from ikun.model.editing.edit import Edit, at, ids_of_kind, text_of, unused_name, with_preview
from ikun.model.editing.layout import Point
from ikun.model.errors import GraphError
from ikun.model.formula import is_built_in
from ikun.model.samples.files import file_type, written_path
from ikun.model.samples.recipes import inputs_of, sizes_of


def add_input(edit: Edit, file: Path, point: Point) -> str:
    """An axis shares a size's name with other inputs, unless another file gives that size another length."""
    from ikun.model.samples.data import Samples

    graph, (scalar, axes) = edit.graph, file_type(file)
    if edit.level:
        raise GraphError("A group has parameters, and no inputs of its own. Leave it first")
    inputs = inputs_of(graph)
    try:
        samples = Samples(graph)
        fixed = {name: samples.sizes[name] for name in samples.fixed_by}
    except GraphError:
        fixed = dict.fromkeys(sizes_of(graph, inputs), -1)
    symbols = {text_of(graph[id], "name") for id in ids_of_kind(graph, "Symbol")}
    sizes = [
        unused_name(name, [*symbols, *(n for n in fixed if fixed[n] != length)]) if name else str(length)
        for name, length in axes
    ]
    wish = re.sub(r"\W+", "_", file.stem, flags=re.ASCII).strip("_")[:24]
    if not wish.isidentifier() or keyword.iskeyword(wish) or is_built_in(wish):
        wish = "x" if file.suffix.lower() == ".npy" else "image"
    name = unused_name(wish, [*symbols, *sizes, *sizes_of(graph, inputs)])
    type = f"{scalar}[{', '.join(sizes)}]" if sizes else scalar
    edit.put(at(node := Node(graph.fresh_id(name), "Symbol", {"name": name, "type": type}), *point))
    set_sample(edit, node.id, file)
    keep_clear(edit, [node.id])
    return node.id


def set_sample(edit: Edit, id: str, file: Path) -> str:
    file_type(file)  # one that cannot be read must not replace a sample
    sample = {"fill": "file", "path": written_path(file, edit.graph.path)}
    edit.put(with_preview(edit.graph[id].with_data(sample=sample), thumbnail=True))
    return id
