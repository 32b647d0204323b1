"""What the editor says about a node, from the tables of kinds and operators."""

from html import escape

import networkx as nx
from PySide6.QtWidgets import QDialog, QTextBrowser, QWidget

from ikun.gui.document import Document
from ikun.gui.theme import theme
from ikun.gui.widgets import as_html, column
from ikun.model.document.graph import Graph, Node
from ikun.model.editing.definitions import Definitions, called_import
from ikun.model.editing.edit import text_of
from ikun.model.editing.faces import Face, Row
from ikun.model.editing.library import Function, called_function
from ikun.model.editing.wiring import describe
from ikun.model.errors import Diagnostic
from ikun.model.formula import is_built_in
from ikun.model.language import standard
from ikun.model.language.kinds import KINDS
from ikun.model.operators import OPERATORS, Operator
from ikun.model.reference.usage import KIND_EXAMPLES, operator_example


def summary(graph: Graph, node: Node) -> str:
    if node.kind == "Extension" and (operator := OPERATORS.get(node.title)):
        return f"{operator.signature}: {operator.help}"
    if imported := called_import(graph, node):
        module, definitions = text_of(imported, "module"), Definitions(graph)
        notes = [each.help for each in definitions.of_module(module) if each.symbol == imported.data.get("symbol")]
        what = "this graph's own group" if definitions.group_of(node) else f"{text_of(imported, 'symbol')} of {module}"
        return " ".join(filter(None, [*notes, f"It calls {what}: double-click to look inside."]))
    return (
        KINDS[node.kind].help
        if node.kind in KINDS
        else "A kind that this release does not know. It is saved back intact."
    )


def problem_text(problem: Diagnostic) -> str:
    message = f"on {problem.target}: {problem.message}" if problem.target else problem.message
    return f"{message.removesuffix('.')}. {problem.mend}" if problem.mend else message


def _coloured(text: str, colour: str) -> str:
    return f"<div style='color: {colour}'>{as_html(text[:600])}</div>"


def tooltip(document: Document, node: Node, face: Face, row: Row | None) -> str:
    colours = theme.colours
    parts = [f"<b>{escape(face.title[:200])}</b> &nbsp; <code>{escape(document.types.get(node.id, ''))}</code>"]
    parts += [
        _coloured(text, colours.text.name())
        for text in (document.value_texts.get(node.id), text_of(node, "comment"))
        if text
    ]
    parts += [
        _coloured(problem_text(p), colours.of_severity(p.severity).name()) for p in document.problems_on(node.id)[:5]
    ]
    if row and row.port:
        about = f"{row.label or row.port.name} takes {describe(row.port.accepts)}. {row.port.help}"
    else:
        about = row.setting.help if row and row.setting and row.setting.help else summary(document.graph, node)
    return "".join([*parts, _coloured(about, colours.muted.name())])


def table(rows: list[tuple[str, str]]) -> str:
    cells = (f"<tr><td><code>{escape(left)}</code></td><td>{escape(right)}</td></tr>" for left, right in rows)
    return f"<table cellspacing='0' cellpadding='4'>{''.join(cells)}</table>"


def _parameters(operator: Operator) -> list[tuple[str, str]]:
    rows = []
    for place, name in enumerate(operator.params):
        repeats = operator.variadic and place == len(operator.params) - 1
        optional = f"Left empty, it is {operator.defaults.get(name)!r}."
        rows.append(
            (name, "Takes a list of wires." if repeats else optional if operator.is_optional(place) else "Needed.")
        )
    return rows


def _function_section(function: Function, is_own: bool) -> str:
    """`is_own`: the page is the function's, rather than that of a Formula which calls it."""
    (library, export), (_, symbol, names, about) = function.read(), function.definition
    texts = [text_of(library[id], "text") for id in nx.ancestors(library.dag, export.id)]
    page = f"<h4>{escape(symbol)}({escape(', '.join(names))})</h4>" + f"<p>{escape(about)}</p>" * (not is_own)
    formulas = list(filter(None, texts))
    return page + (
        f"<pre style='white-space: pre-wrap'>{escape(formulas[0][:4000])}</pre>" if len(formulas) == 1 else ""
    )


def node_page(graph: Graph, node: Node) -> str:
    imported, operator = called_import(graph, node), OPERATORS.get(node.title)
    title = text_of(imported, "symbol") if imported else node.title
    is_standard = imported and text_of(imported, "module") == standard.MODULE and is_built_in(title)
    page = f"<h2>{escape(title)}</h2><p>{escape(summary(graph, node))}</p>"
    if operator:
        page += f"<h4>Ports</h4>{table(_parameters(operator))}"
    elif (kind := KINDS.get(node.kind)) and not imported:
        ports = [(p.name + "[]" * p.many, f"Takes {describe(p.accepts)}. {p.help}") for p in node.ports]
        settings = [(s.name, f"{', '.join(s.choices) or s.form.capitalize()}. {s.help}") for s in kind.settings]
        page += "".join(
            f"<h4>{name}</h4>{table(rows)}" for name, rows in (("Ports", ports), ("Settings", settings)) if rows
        )
    if function := called_function(graph, node):
        page += _function_section(function, is_own=imported is not None)
    if example := operator_example(title) if operator or is_standard else not imported and KIND_EXAMPLES.get(node.kind):
        page += f"<h4>Example</h4><p><code>{escape(example)}</code></p>"
    return page


def show_page(parent: QWidget, title: str, html: str) -> None:
    dialog, browser = QDialog(parent, windowTitle=title), QTextBrowser()
    browser.document().setDocumentMargin(16)
    browser.setHtml(html)
    dialog.setLayout(column(browser))
    browser.document().setTextWidth(540)
    dialog.resize(560, min(620, round(browser.document().size().height()) + 16))
    dialog.finished.connect(dialog.deleteLater)
    dialog.show()
