"""Expanding and collapsing Formulas on the canvas: the nodes take the text's place, and the rest makes room."""

from collections.abc import Collection

from ikun.model.editing.arrange import inline_literals, keep_clear, lay_out, make_room
from ikun.model.editing.edit import Edit, has_box, with_inlined


def expand(edit: Edit, id: str) -> list[str]:
    """Returns the new nodes."""
    from ikun.model.editing.refactor import expand_formula

    graph = edit.graph
    edit.apply(changes := expand_formula(graph, id))
    new = [graph[each] for each in changes if id in graph and each in graph]
    inline_literals(edit, [node for node in new if node.id != id])
    ids = [node.id for node in new if has_box(graph, graph[node.id])]
    if ids:
        edit.put(*(graph[each].with_data(group=edit.level) for each in ids))
        lay_out(edit, ids)
        make_room(edit, id, still=ids)
        keep_clear(edit, ids)
    return ids


def collapse(edit: Edit, ids: Collection[str]) -> list[str]:
    """Returns the Formula."""
    from ikun.model.editing.refactor import collapse_to_formula

    edit.apply(changes := collapse_to_formula(edit.graph, with_inlined(edit.graph, ids)))
    made = [id for id, node in changes.items() if node]
    if has_box(edit.graph, edit.graph[made[0]]):  # a short one is shown in its user's port
        make_room(edit, made[0])
    return made
