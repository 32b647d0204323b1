"""Edits of a loop as a whole."""

from collections.abc import Iterable

from ikun.model.document.graph import Node
from ikun.model.editing.arrange import keep_clear
from ikun.model.editing.edit import Edit, at, position
from ikun.model.editing.faces import Faces
from ikun.model.editing.loop_parts import hidden_parts, loop_of, loop_parts
from ikun.model.errors import GraphError


def toggle_parts(edit: Edit, ids: Iterable[str]) -> list[str]:
    """Shows the Lambdas, StateUpdates and Seqs of the loops that those nodes are in, or hides them again."""
    graph, faces = edit.graph, Faces(edit.graph)
    owners = (loop.node if (loop := faces.loop(graph[id])) else loop_of(graph, graph[id]) or graph[id] for id in ids)
    loops = {node.id: node for node in owners if loop_parts(graph, node)}
    if not loops:
        raise GraphError("Select a Map, Reduce, Filter, Repeat, scan or tabulate that has a body of its own")
    is_showing = any(hidden_parts(graph, node) for node in loops.values())
    for node in loops.values():
        edit.put(*(part.with_data(pos=None, group=None, reroutes=None) for part in hidden_parts(graph, node)))
        edit.put(node.with_data(collapsed=False if is_showing else None, reroutes=None))
    return list(loops)


def add_reg(edit: Edit, id: str) -> str:
    """Gives a Repeat another value to carry, and returns its Reg. What used the one result reads the first."""
    graph, loop = edit.graph, Faces(edit.graph).loop(edit.graph[id])
    if loop is None or loop.node.kind != "Repeat" or not loop.entries:
        raise GraphError("Select a Repeat that is drawn as a zone")

    def add(kind: str, data: dict[str, object], **ports: str | tuple[str, ...]) -> str:
        edit.put(node := Node(graph.fresh_id(kind), kind, data, ports))
        return node.id

    reg = add("Reg", {}, value=add("Constant", {"value": 0, "inline": True}))
    edit.put(at(graph[reg], *(position(graph[loop.entries[-1]]) or (0, 0))).with_data(group=edit.level))
    update, body = add("StateUpdate", {}, target=reg, value=reg), loop.parts[0]
    if body.kind == "Seq":
        edit.put(body.with_input("items", (*body.sources("items"), update)))
    else:
        edit.put(loop.node.with_input("body", add("Seq", {}, items=(body.id, update))))
        if users := list(graph.dag.successors(loop.node.id)):
            first = add("Extension", {"name": "get_index"}, args=(loop.node.id, add("Constant", {"value": 0})))
            edit.put(*(graph[user].with_sources({loop.node.id: first}) for user in users))
    keep_clear(edit, [reg])
    return reg
