"""The workspaces: for each part of the job, which panes are open and how much room they get."""

from typing import NamedTuple


class Workspace(NamedTuple):
    icon: str
    about: str
    side: tuple[str, ...]  # the panes left of the canvas, from the top
    below: tuple[tuple[str, ...], ...]  # the stacks of tabs under it, from the left. The first of each is in front
    share: float  # of the height that those take


# A pane that a workspace leaves out joins its first stack when it is asked for. Each fits a screen of 1280x800.
WORKSPACES = {
    "Build": Workspace(
        "workflow", "Wire the graph and see its data",
        ("Palette", "Inspector"), (("Preview", "Problems", "Run", "Lowering"), ("Code",)), 0.45,
    ),
    "Lower": Workspace("layers", "Step through the passes", (), (("Lowering", "Problems"),), 0.68),
    "Code": Workspace("file-code", "Read the source and what it compiles to", (), (("Code", "Problems"),), 0.76),
    "Profile": Workspace("gauge", "Run, check and time the kernels", (), (("Profile", "Run", "Code"),), 0.74),
}  # fmt: skip
