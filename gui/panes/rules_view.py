"""Within one pass: what it did not do and why, and each rule that fired."""

from collections.abc import Callable, Mapping, Sequence
from html import escape

from PySide6.QtCore import QUrl, Signal
from PySide6.QtWidgets import QTextBrowser

from ikun.gui.live import Live
from ikun.gui.panes.code_view import coloured_words
from ikun.gui.theme import code_font, mix, theme
from ikun.lowering.explain.stages import Example, Summary
from ikun.lowering.trace import Rule
from ikun.model.editing.faces import node_title

_MOST_NODES, _MOST_REMARKS, _LONGEST_LINE = 5, 50, 240


class RulesView(QTextBrowser):
    rule_opened = Signal(str)

    def __init__(self, live: Live) -> None:
        super().__init__(openLinks=False)
        self._live = live
        self._links: list[Callable[[], object]] = []
        self.examples: Mapping[Rule, Sequence[Example]] = {}
        self._step_name = ""
        self.setMinimumSize(80, 30)
        self.document().setDocumentMargin(8)
        self.anchorClicked.connect(self._follow)

    def show_rules(self, step: Summary, examples: Mapping[Rule, Sequence[Example]]) -> None:
        self.examples, self._links = examples, []
        parts = []
        for remark in step.remarks[:_MOST_REMARKS]:
            parts.append(f"<p>{_tinted('●', 'yellow')} {escape(remark.message)} {self._nodes(remark.origins)}</p>")
        if len(step.remarks) > _MOST_REMARKS:
            parts.append(f"<p>{_tinted(f'and {len(step.remarks) - _MOST_REMARKS:,} more', 'muted')}</p>")
        for rule, some in examples.items():
            parts.append(self._rule(rule, some, step.rules.get(rule, len(some))))
        nothing = "This pass is switched off." if step.skipped else "No rule fired in this step."
        top = self.verticalScrollBar().value() if step.name == self._step_name else 0
        self._step_name = step.name
        self.document().setDefaultStyleSheet("p { margin: 3px 0 } a { text-decoration: none }")
        self.setHtml("".join(parts) or f"<p>{_tinted(nothing, 'muted')}</p>")
        self.verticalScrollBar().setValue(top)

    def _rule(self, rule: Rule, examples: Sequence[Example], count: int) -> str:
        title = f"<b>{escape(rule.name)}</b> {_tinted(f'× {count:,}', 'muted')}"
        parts = [f"<p style='margin-top: 8px'>{title}<br>{_tinted(rule.explanation.replace('`', ''), 'muted')}</p>"]
        for example in examples:
            sides = _code(example.before, "−", "red") + _code(example.after, "+", "green")
            parts.append(f"<table width='100%' cellspacing='0' cellpadding='2'>{sides}</table>" if sides else "")
            parts.append(f"<p>{self._nodes(example.origins)}</p>" if example.origins else "<p></p>")
        if count > len(examples):
            more = self._link(f"{count - len(examples):,} more…", lambda: self.rule_opened.emit(rule.name))
            parts.append(f"<p>{more}</p>")
        return "".join(parts)

    def _nodes(self, origins: frozenset[str]) -> str:
        live, ids = self._live, sorted(origins)

        def link(text: str, nodes: Sequence[str]) -> str:
            return self._link(text, lambda: live.document.reveal(nodes))

        links = [link(node_title(live.document.graph, id), [id]) for id in ids[:_MOST_NODES]]
        if len(ids) > _MOST_NODES:
            links.append(link(f"all {len(ids):,}", ids))
        return f"{_tinted('→', 'muted')} {_tinted(' · ', 'muted').join(links)}" if links else ""

    def _link(self, text: str, follow: Callable[[], object]) -> str:
        self._links.append(follow)
        return f"<a href='link:{len(self._links) - 1}'>{escape(text)}</a>"

    def _follow(self, url: QUrl) -> None:
        self._links[int(url.path())]()


def _tinted(text: str, colour: str) -> str:
    return f"<span style='color: {theme.colours.named(colour).name()}'>{escape(text)}</span>"


def _code(text: str, sign: str, tint: str) -> str:
    if not text:
        return ""
    colours, lines = theme.colours, []
    for line in text.splitlines():
        line, pieces, done = line[:_LONGEST_LINE], [], 0
        for start, length, colour in coloured_words("ir", line, colours.dark):
            word = escape(line[start : start + length])
            pieces += [escape(line[done:start]), f"<span style='color: {colour.name()}'>{word}</span>"]
            done = start + length
        lines.append("".join(pieces) + escape(line[done:]))
    families = ", ".join(f'"{family}"' for family in code_font().families())
    ground = mix(colours.panel, colours.named(tint), 0.11).name()
    cell = f"<td style='white-space: pre-wrap; font-family: {families}'>{'<br>'.join(lines)}</td>"
    return f"<tr bgcolor='{ground}'><td width='16' align='center'>{_tinted(sign, tint)}</td>{cell}</tr>"
