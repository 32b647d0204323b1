"""Every command, once: the menus, the shortcuts, the command palette and the help page all come from this table."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from ikun.gui.canvas import choosing, operations
from ikun.gui.canvas.canvas import Canvas
from ikun.gui.document import Document
from ikun.gui.shell import command_search, exporting, files, gradients, importing, tutorial
from ikun.gui.shell.doctor import show_doctor
from ikun.gui.shell.page import Page
from ikun.gui.shell.workbench import Workbench
from ikun.gui.shell.workspaces import WORKSPACES
from ikun.gui.state import settings, shows_minimap
from ikun.gui.theme import MODES, theme
from ikun.gui.widgets.dialogs import ask
from ikun.gui.widgets.formula_editor import FormulaEditor
from ikun.runtime.devices.probe import version_of


class Scope(Enum):
    WORKBENCH = auto()  # run(bench)
    PAGE = auto()  # run(bench, page), while a document is in view
    CANVAS = auto()  # run(canvas); its keys work while the canvas has the focus


class Command(NamedTuple):
    title: str
    keys: str  # alternatives, separated by spaces
    scope: Scope
    run: Callable[..., object]
    icon: str = ""
    when: Callable[[Document], object] = lambda document: True
    is_checked: Callable[[Workbench], bool] | None = None  # for a command that has a tick


class Menu(NamedTuple):
    title: str
    items: list[Command | Menu | None]  # None is a separator


def _bench(title: str, keys: str, run: Callable[[Workbench], object], icon: str = "") -> Command:
    return Command(title, keys, Scope.WORKBENCH, run, icon)


def _page(title: str, keys: str, run: Callable[..., object], icon: str = "", **bound: Any) -> Command:
    return Command(title, keys, Scope.PAGE, partial(run, **bound), icon)


def _canvas(title: str, keys: str, run: Callable[..., object], icon: str = "", **bound: Any) -> Command:
    return Command(title, keys, Scope.CANVAS, partial(run, **bound), icon)


def _selection(title: str, keys: str, run: Callable[..., object], icon: str = "", **bound: Any) -> Command:
    return _canvas(title, keys, run, icon, **bound)._replace(when=lambda each: each.selection or each.selected_frames)


def _node(title: str, keys: str, run: Callable[..., object], kind: str | None = None, **bound: Any) -> Command:
    """A command for one selected node, of that kind if one is given."""

    def when(document: Document) -> bool:
        return len(document.selection) == 1 and kind in (None, document.graph[min(document.selection)].kind)

    return _canvas(title, keys, run, **bound)._replace(when=when)


def _step_history(bench: Workbench, page: Page, step: int) -> None:
    if page.canvas.editors.widget or isinstance(bench.window().focusWidget(), FormulaEditor):
        bench.finish_typing()
    stack = page.document.undo_stack
    stack.setIndex(stack.index() + step)


def _theme(mode: str) -> Command:
    def use(_: Workbench) -> None:
        settings().setValue("theme", mode)
        theme.use(mode)

    return _bench(f"{mode.capitalize()} Theme", "", use)._replace(is_checked=lambda _: theme.mode == mode)


def _workspace(name: str, keys: str) -> Command:
    def switch(bench: Workbench, page: Page) -> None:
        bench.docks.switch_to(name)
        page.canvas.setFocus()

    command = _page(f"{name} Workspace", keys, switch, WORKSPACES[name].icon)
    return command._replace(is_checked=lambda bench: bench.docks.workspace == name)


def _toggle_minimap(bench: Workbench) -> None:
    settings().setValue("minimap", not shows_minimap())
    for page in bench.pages:
        page.canvas.minimap.is_wanted = shows_minimap()
        page.canvas.minimap.follow(page.canvas.visible_rect())


def _show_about(bench: Workbench) -> None:
    about = "Design GPU kernels as node graphs.\nBuilt on Qt, with icons from Lucide."
    ask(bench, f"IKun Studio {version_of('ikun-studio')}", more=about)


_DIRECTIONS = {"Left": (-1, 0), "Right": (1, 0), "Up": (0, -1), "Down": (0, 1)}


def _each_way(title: str, modifier: str, run: Callable[..., object], **bound: Any) -> Menu:
    ways = _DIRECTIONS.items()
    return Menu(
        title, [_canvas(f"{title} {way}", modifier + way, run, dx=dx, dy=dy, **bound) for way, (dx, dy) in ways]
    )


# fmt: off
MENUS = [
    Menu("&File", [
        _bench("New", "Ctrl+N", Workbench.new_page, "file-plus"),
        _bench("Open…", "Ctrl+O", files.open_chosen, "folder-open"),
        Menu("Open Recent", []),
        Menu("Import", [
            _bench("Import Python File…", "Ctrl+I", files.import_chosen),
            _bench("Import Pasted Code…", "", importing.from_clipboard),
        ]),
        _bench("Start Page and Examples", "Ctrl+Shift+H", lambda bench: bench.show_page(None), "house"),
        None,
        _page("Save", "Ctrl+S", files.save_page, "save"),
        _page("Save As…", "Ctrl+Shift+S", files.save_page_as),
        Menu("Export", [
            *(_page(f"Export {name} Source…", "", exporting.export_source, "file-code", target=target)
              for target, (name, _) in exporting.SOURCES.items()),
            _page("Export Bundle…", "Ctrl+E", exporting.choose_bundle, "package"),
            None,
            *(_page(f"Export {name} for the Current Sizes…", "", exporting.export_source, "file-code",
                    target=target, fixes_sizes=True) for target, (name, _) in exporting.SOURCES.items()),
            _page("Export Bundle for the Current Sizes…", "", exporting.choose_bundle, "package", fixes_sizes=True),
            None,
            _page("Export SVG…", "", exporting.export_picture, suffix=".svg"),
            _page("Export PNG…", "", exporting.export_picture, suffix=".png"),
        ]),
        None,
        _page("Close", "Ctrl+W", files.close_page),
        _bench("Quit", "Ctrl+Q", lambda bench: bench.window().close()),
    ]),
    Menu("&Edit", [
        _page("Undo", "Ctrl+Z", _step_history, "undo-2", step=-1),
        _page("Redo", "Ctrl+Shift+Z Ctrl+Y", _step_history, "redo-2", step=1),
        None,
        _selection("Cut", "Ctrl+X", operations.cut),
        _selection("Copy", "Ctrl+C", operations.copy, "copy"),
        _canvas("Paste", "Ctrl+V", operations.paste),
        _selection("Duplicate", "Ctrl+D", operations.duplicate),
        _selection("Delete", "Del Backspace", operations.delete, "trash"),
        _selection("Delete and Reconnect", "Ctrl+Del Ctrl+Backspace", operations.delete, reconnect=True),
        _canvas("Clear the Graph", "", operations.clear),
        None,
        _canvas("Select All", "Ctrl+A", operations.select_all),
        _selection("Select None", "Ctrl+Shift+A", lambda canvas: canvas.document.select(())),
        _selection("Select Upstream", "[", operations.select_linked, upstream=True),
        _selection("Select Downstream", "]", operations.select_linked, upstream=False),
        _each_way("Select", "", operations.walk),
        _each_way("Extend Selection", "Shift+", operations.walk, extending=True),
        _each_way("Move", "Alt+", operations.nudge),
        None,
        _canvas("Find…", "Ctrl+F", choosing.find, "search"),
        _canvas("Next Problem", "N", operations.next_problem, "circle-alert"),
        _canvas("Mend…", "Ctrl+.", choosing.mend, "wand-sparkles"),
    ]),
    Menu("&Node", [
        _canvas("Add…", "Tab Shift+A", operations.add_node, "plus"),
        _node("Add After…", "A", operations.add_after, inserting=False),
        _node("Insert After…", "I", operations.add_after, inserting=True),
        _node("Connect To…", "W", choosing.connect),
        _selection("Disconnect…", "Shift+W", choosing.pick_wire, rerouting=False),
        _selection("Reroute…", "R", choosing.pick_wire, rerouting=True),
        None,
        _selection("Edit, or Enter Group", "Return Enter", operations.edit_or_enter),
        _selection("Rename", "F2", operations.rename),
        _selection("Bypass", "M", operations.toggle, key="bypass"),
        _selection("Thumbnail", "T", operations.toggle_thumbnails, "image"),
        _selection("Shrink to Title", "H", operations.toggle, key="collapsed"),
        None,
        _selection("Group", "Ctrl+G", operations.group, "package"),
        _node("Ungroup", "Ctrl+Shift+G", operations.ungroup, "Apply"),
        _canvas("Leave Group", "U", operations.leave_group)._replace(when=lambda document: document.trail),
        _node("Open Library Function", "O", operations.open_function),
        _node("Copy Library Function In", "", operations.copy_function_in),
        _node("Expand to Nodes", "E", operations.expand_formula, "Formula"),
        _selection("Collapse to Formula", "Shift+E", operations.collapse_to_formula, "radical"),
        _selection("Show or Hide a Loop's Nodes", "X", operations.toggle_loop_nodes),
        _node("Carry Another Value", "Shift+R", operations.add_reg, "Repeat"),
        None,
        _canvas("Add Comment Frame", "C", operations.add_frame, "frame"),
        _canvas("Lay Out", "L", operations.lay_out, "layout-dashboard"),
    ]),
    Menu("&View", [
        _bench("Command Palette…", "Ctrl+Shift+P Ctrl+K F3", command_search.pick_command, "command"),
        None,
        _canvas("Frame Selection", "F", Canvas.frame_selection),
        _canvas("Frame All", "Home", Canvas.frame_all, "maximize"),
        _canvas("Zoom In", "Ctrl++ Ctrl+=", Canvas.zoom_by, "zoom-in", factor=1.25),
        _canvas("Zoom Out", "Ctrl+-", Canvas.zoom_by, "zoom-out", factor=0.8),
        _canvas("Actual Size", "Ctrl+0", lambda canvas: canvas.zoom_by(1 / canvas.zoom)),
        _each_way("Pan", "Ctrl+", Canvas.pan_by_key),
        _bench("Minimap", "", _toggle_minimap)._replace(is_checked=lambda _: shows_minimap()),
        None,
        *(_workspace(name, f"Ctrl+{number}") for number, name in enumerate(WORKSPACES, 1)),
        Menu("Panes", []),
        _page("Go to the Next Pane", "F6", lambda bench, page: bench.docks.focus_next()),
        _page("Maximise or Restore", "Ctrl+Shift+F", lambda bench, page: bench.docks.toggle_maximised(), "maximize-2"),
        _page("Reset the Workspace", "", lambda bench, page: bench.docks.reset()),
        _bench("Next Tab", "Ctrl+Tab Ctrl+PgDown", lambda bench: bench.step_tab(1)),
        _bench("Previous Tab", "Ctrl+Shift+Tab Ctrl+PgUp", lambda bench: bench.step_tab(-1)),
        None,
        Menu("Theme", list(map(_theme, MODES))),
    ]),
    Menu("&Compile", [
        _page("Make Backward Graph", "", gradients.make_backward),
        _page("Go to Linked Nodes", "Ctrl+Alt+B", gradients.go_to_linked),
        None,  # the panes' own commands follow
    ]),
    Menu("&Help", [
        _canvas("Help on This Node", "F1", operations.show_help, "circle-help"),
        _bench("Tutorial", "", tutorial.show),
        _bench("Gestures and Shortcuts", "Ctrl+/", command_search.show_shortcuts),
        _bench("Check a Device…", "", show_doctor),
        _bench("About IKun Studio", "", _show_about),
    ]),
]
# fmt: on

CONTEXT_MENU = (
    "Add…", "Add After…", "Insert After…", "", "Cut", "Copy", "Paste", "Duplicate", "Delete", "Delete and Reconnect",
    "", "Rename", "Bypass", "Thumbnail", "Group", "Ungroup", "Expand to Nodes", "Collapse to Formula",
    "Show or Hide a Loop's Nodes", "Carry Another Value", "", "Add Comment Frame", "Lay Out", "Frame All",
)  # fmt: skip
