"""`--size`, `--fix-sizes`, `--arch` and `--checks`, where they say what to compile for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

if TYPE_CHECKING:
    from ikun.lowering.options import Options
    from ikun.model.document.graph import Graph


class Fixed(NamedTuple):
    sizes: Sequence[str] = ()  # each as NAME=N
    all_sizes: bool = False
    arch: str | None = None
    checks: str = "wait"

    def keywords(self, graph: "Graph") -> dict[str, Any]:
        """As `ikun.compile` takes them."""
        from ikun.lowering.options import options_for, sample_sizes
        from ikun.model.errors import GraphError

        sizes = sample_sizes(graph) if self.all_sizes else {}
        for given in self.sizes:
            name, _, number = given.rpartition("=")
            if not name or not number.isdecimal() or len(number) > 18:
                raise typer.BadParameter(f"{given!r} is not a size's name, '=' and a number.", param_hint="--size")
            sizes[name] = int(number)
        keywords: dict[str, Any] = {
            "sizes": sizes if sizes or self.all_sizes else None,
            "arch": self.arch,
            "checks": self.checks,
        }
        try:
            options_for(graph, **keywords)
        except GraphError as error:
            raise typer.BadParameter(str(error)) from None
        return keywords

    def options(self, graph: "Graph") -> "Options":
        from ikun.lowering.options import options_for

        return options_for(graph, **self.keywords(graph))
