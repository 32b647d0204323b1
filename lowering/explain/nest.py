"""Array IR as a nest of loops: each node placed in the outermost loop that has its variables."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from ikun.model.ir.node import LOOPS, Node


@dataclass(eq=False, slots=True, repr=False)
class Scope:
    """The top level, or the inside of one loop. `members` come after their arguments."""

    parent: "Scope | None" = None
    loop: "Placed | None" = None
    variables: tuple[Node, ...] = ()
    members: dict[Node, "Placed"] = field(default_factory=dict)

    def home(self, node: Node) -> "Scope":
        """Where `node` is computed when it is used here."""
        scope = self
        while scope.parent is not None and node.free.isdisjoint(scope.variables):
            scope = scope.parent
        return scope


@dataclass(eq=False, slots=True, repr=False)
class Placed:
    """A node in one scope. Two loops that bind one variable each have their own."""

    node: Node
    scope: Scope
    args: list["Placed"] = field(default_factory=list)
    inner: Scope | None = None
    uses: int = 0
    hoisted: bool = False  # some use is inside a loop that it stands outside of


class Nest:
    """`order` has every placed node after its arguments, and `scopes` every scope after its parent.

    The arguments of `opaque` nodes are left out.
    """

    def __init__(self, roots: Iterable[Node], opaque: Container[Node] = ()) -> None:
        self.top = Scope()
        self.scopes = [self.top]
        self.order: list[Placed] = []
        self._opaque = opaque
        self.roots = [self._place(root) for root in roots]

    def _place(self, root: Node) -> Placed:
        whole = Placed(root, self.top)
        stack = [(whole, iter([(root, self.top)]))]
        while stack:
            user, operands = stack[-1]
            for node, used_in in operands:
                home = used_in.home(node)
                known = home.members.get(node)
                placed = known or Placed(node, home)
                placed.uses += 1
                placed.hoisted |= home is not used_in and user.node.op not in ("var", "state")
                user.args.append(placed)
                if known is None:
                    stack.append((placed, self._operands(placed)))
                    break
            else:
                stack.pop()
                if user is not whole:
                    user.scope.members[user.node] = user
                    self.order.append(user)
        return whole.args[0]

    def _operands(self, placed: Placed) -> Iterator[tuple[Node, Scope]]:
        node, outer = placed.node, placed.scope
        if node in self._opaque:
            return iter(())
        if node.op not in LOOPS:
            return ((arg, outer) for arg in node.args)
        inner = placed.inner = Scope(outer, placed, node.args[: node.bound])
        self.scopes.append(inner)
        before = _read_before(node)
        return ((arg, outer if place in before else inner) for place, arg in enumerate(node.args))


def _read_before(loop: Node) -> range:
    """The places of the arguments that are read once, before the first round."""
    match loop.op:
        case "tabulate":
            return range(0)
        case "positions":
            return range(2, 3)
        case "fold" | "scan" | "while":
            return range(loop.bound, loop.bound + loop.attr)
    return range(loop.bound, loop.bound + 1)
