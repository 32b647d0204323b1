"""The subcommands and their options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ikun.cli.terminal import complain, say, table

app = typer.Typer(
    help="Design GPU kernels as node graphs. With no command, or with only a FILE, opens the editor.",
    add_completion=False,
    rich_markup_mode=None,  # importing Rich would double the time of --help
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Target = Literal["cuda", "metal", "cpu"]
Kind = Literal["source", "torch", "cupy", "mlx", "cmake"]

TIMED_DEVICES = ("cpu", "cuda", "metal")
ALL_DEVICES = ("reference", *TIMED_DEVICES, "cuda-sim", "metal-sim")


def _device_option(names: Sequence[str], usual: str = "By default, the best here.") -> Any:
    """`--on`, which takes one of `names` or an address. The runtime checks addresses."""
    choices = f"{', '.join(names)}, or ssh://[USER@]HOST[:PORT]/DEVICE"

    def check(on: str | None) -> str | None:
        if on is not None and on not in names and "://" not in on:
            raise typer.BadParameter(f"{on!r} is not one of {choices}.")
        return on

    return typer.Option(metavar="DEVICE", callback=check, help=f"One of {choices}. {usual}")


File = Annotated[Path, typer.Argument(metavar="FILE", help="A graph, *.ikun.json.")]
On = Annotated[str | None, _device_option(ALL_DEVICES)]
TimedOn = Annotated[str | None, _device_option(TIMED_DEVICES)]
Inputs = Annotated[Path | None, typer.Option(metavar="IN.npz", help="The inputs; by default the graph's samples.")]
Sizes = Annotated[list[str] | None, typer.Option("--size", metavar="NAME=N", help="A size of the samples.")]
Types = Annotated[list[str] | None, typer.Option("--type", metavar="NAME=TYPE", help="Fix a type variable.")]
FixedSizes = Annotated[list[str] | None, typer.Option("--size", metavar="NAME=N", help="Compile only for this size.")]
FixSizes = Annotated[bool, typer.Option("--fix-sizes", help="Fix every size, at the samples' unless it is given.")]
Arch = Annotated[str | None, typer.Option(metavar="sm_NN", help="For CUDA. By default, sm_75 and later.")]
Checks = Annotated[Literal["wait", "assert"], typer.Option(help="For CUDA: with assert, no call waits for a check.")]
Output = Annotated[Path | None, typer.Option("-o", "--output", help="By default, standard output.")]
Trust = Annotated[bool, typer.Option("--trust", help="Run the code that a CrossLangCall brings.")]


def names() -> list[str]:
    return [command.name or command.callback.__name__ for command in app.registered_commands if command.callback]


def _show_version(wanted: bool) -> None:
    if wanted:
        from ikun.runtime.devices.probe import version_of

        say([f"IKun Studio {version_of('ikun-studio')}"])
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def edit(file: Annotated[Path | None, typer.Argument(metavar="[FILE]")] = None) -> None:
    """Open the editor."""
    from ikun.cli.qt import has_screen, require_qt

    if not has_screen():
        from ikun.cli import compiling

        compiling.show_without_screen(file)
        return
    require_qt(window=True)
    from ikun.gui.main import run

    raise typer.Exit(run(file))


@app.command("import")
def import_code(
    source: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help="A function, a module, or a call: Block(64).")],
    input: Annotated[list[str] | None, typer.Option(metavar="NAME=TYPE", help='Such as x="f32[n, d]".')] = None,
    size: Sizes = None,
    output: Output = None,
) -> None:
    """Make a graph from a NumPy function or a PyTorch module. This runs FILE.py."""
    from ikun.cli import importing

    importing.run(source, input or [], size or [], output)


@app.command()
def check(
    file: File,
    target: Annotated[Target | None, typer.Option(help="By default, every one.")] = None,
    run: Annotated[bool, typer.Option("--run", help="Also run every entry point against the interpreter.")] = False,
    against: Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Run them against your function.")] = None,
    on: On = None,
    trust: Trust = False,
) -> None:
    """Print a graph's errors and warnings; with --run, also check its results."""
    from ikun.cli import compiling

    compiling.check(file, target)
    if run or against or on:
        from ikun.cli import checking

        checking.run(file, target, on, against, trust)


@app.command()
def lower(
    file: File,
    target: Annotated[Target, typer.Option()] = "cuda",
    after: Annotated[str | None, typer.Option(metavar="PASS", help="Print the program after this pass.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="PASS", help="Switch an optional pass off.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Run each step against the interpreter.")] = False,
    size: Sizes = None,
    fix_sizes: FixSizes = False,
    arch: Arch = None,
    checks: Checks = "wait",
    types: Types = None,
    trust: Trust = False,
) -> None:
    """Show the passes, the rules that fired, and the costs."""
    from ikun.cli import compiling
    from ikun.cli.arguments import Fixed, load_graph

    graph = load_graph(file, types, size)
    compiling.lower(graph, target, after, skip or [], verify, trust, Fixed(None, fix_sizes, arch, checks))


@app.command()
def emit(
    file: File,
    target: Annotated[Target, typer.Option()],
    output: Output = None,
    size: FixedSizes = None,
    fix_sizes: FixSizes = False,
    arch: Arch = None,
    checks: Checks = "wait",
    types: Types = None,
) -> None:
    """Write the kernels' source."""
    from ikun.cli import compiling
    from ikun.cli.arguments import Fixed, load_graph

    compiling.emit(load_graph(file, types), target, output, Fixed(size, fix_sizes, arch, checks))


@app.command()
def export(
    file: File,
    kind: Annotated[Kind, typer.Option("--as")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR")],
    backward: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For torch and mlx: a backward graph, for the derived one.")
    ] = None,
    no_backward: Annotated[bool, typer.Option("--no-backward", help="For torch and mlx: carry no gradient.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace files that no export wrote.")] = False,
    size: FixedSizes = None,
    fix_sizes: FixSizes = False,
    arch: Arch = None,
    checks: Checks = "wait",
    types: Types = None,
    trust: Trust = False,
) -> None:
    """Write a bundle that needs nothing of IKun's."""
    from ikun.cli.arguments import Fixed, load_graph
    from ikun.emit.bundles import WouldOverwrite, render_bundle, write_bundle
    from ikun.model.document.file import load
    from ikun.model.errors import GraphError
    from ikun.runtime.devices.reference import call_foreign

    if backward and no_backward:
        raise typer.BadParameter("give this or --no-backward, not both", param_hint="--backward")
    graph, gradient = load_graph(file, types), load(backward) if backward else None
    fixed = Fixed(size, fix_sizes, arch, checks).keywords(graph)
    bundle = render_bundle(graph, kind, False if no_backward else gradient, call_foreign if trust else None, **fixed)
    try:
        say(map(str, write_bundle(bundle, output, force)))
    except WouldOverwrite as error:
        raise GraphError(f"{error}. Pass --force to replace them.") from None
    complain(f"note: {note}" for note in bundle.notes)


@app.command()
def grad(
    file: File,
    output: Output = None,
    wanted: Annotated[
        list[str] | None, typer.Option("--for", metavar="NAME", help="An input; by default, each that has floats.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare the gradients with finite differences.")] = False,
    backward: Annotated[Path | None, typer.Option(metavar="FILE", help="Check this graph instead.")] = None,
    on: Annotated[str | None, _device_option(ALL_DEVICES, "By default, the interpreter in f64.")] = None,
    inputs: Inputs = None,
    size: Sizes = None,
    types: Types = None,
    trust: Trust = False,
) -> None:
    """Derive the backward graph, or check one."""
    from ikun.cli import gradients
    from ikun.cli.arguments import load_graph

    for name, given in (("--backward", backward), ("--on", on), ("--inputs", inputs), ("--size", size)):
        if given and not check:
            raise typer.BadParameter("it needs --check", param_hint=name)
    if backward and (output or wanted):
        raise typer.BadParameter("nothing is derived then, so -o and --for do not apply", param_hint="--backward")
    gradients.run(load_graph(file, types, size), output, wanted or [], check, backward, on, inputs, bool(size), trust)


@app.command()
def run(
    file: File,
    on: On = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FILE", help="A .npz of all inputs, or a .npy or a picture for one. Else, the samples."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="OUT", help="A .npz file; for one output also .npy or a picture. Else, print."
        ),
    ] = None,
    size: Sizes = None,
    fix_sizes: FixSizes = False,
    arch: Arch = None,
    checks: Checks = "wait",
    types: Types = None,
    trust: Trust = False,
) -> None:
    """Run a graph."""
    from ikun.cli import running
    from ikun.cli.arguments import Fixed, load_graph

    running.run(load_graph(file, types, size), on, inputs or [], output, trust, Fixed(None, fix_sizes, arch, checks))


@app.command()
def bench(
    file: File,
    on: TimedOn = None,
    inputs: Inputs = None,
    size: Sizes = None,
    fix_sizes: FixSizes = False,
    arch: Arch = None,
    checks: Checks = "wait",
    types: Types = None,
    trust: Trust = False,
) -> None:
    """Time a graph, against the device's copy rate."""
    from ikun.cli import running
    from ikun.cli.arguments import Fixed, load_graph

    running.bench(load_graph(file, types, size), on, inputs, trust, Fixed(None, fix_sizes, arch, checks))


@app.command()
def profile(
    file: File,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="A size, a scalar input, or a value that the host reads back."),
    ] = None,
    inputs: Annotated[Path | None, typer.Option(metavar="IN.npz", help="Inputs; by default the samples.")] = None,
    full_size: Annotated[bool, typer.Option("--full-size", help="Grow the other sizes to fill the GPU.")] = False,
    fixed: Annotated[bool, typer.Option("--fixed", help="Compile for these sizes alone.")] = False,
    lines: Annotated[bool, typer.Option("--lines", help="Show the counts beside each line of the source.")] = False,
    types: Types = None,
) -> None:
    """Estimate a graph's time on an H100, with no GPU."""
    from ikun.cli import profiling
    from ikun.cli.arguments import load_graph

    profiling.run(load_graph(file, types), size or [], inputs, full_size, fixed, lines)


@app.command()
def tune(
    file: File,
    on: TimedOn = None,
    inputs: Inputs = None,
    size: Sizes = None,
    types: Types = None,
    budget: Annotated[float, typer.Option(min=0.1, max=86400, metavar="SECONDS", help="How long to search.")] = 20,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Save the tuned graph there.")] = None,
    in_place: Annotated[bool, typer.Option("--in-place", help="Save the tuned graph over FILE.")] = False,
    estimate: Annotated[bool, typer.Option("--estimate", help="Rank by estimates for an H100, with no GPU.")] = False,
    trust: Trust = False,
) -> None:
    """Try schedules, and offer the fastest as nodes."""
    from ikun.cli import tuning

    if output and in_place:
        raise typer.BadParameter("give this or --in-place, not both", param_hint="-o")
    if estimate and on:
        raise typer.BadParameter("give this or --estimate, not both", param_hint="--on")
    if budget != budget:
        raise typer.BadParameter("nan is not a time", param_hint="--budget")
    tuning.run(file, on, inputs, size or [], types or [], budget, output, in_place, trust, estimate)


@app.command()
def draw(
    file: File,
    output: Annotated[Path, typer.Option("-o", "--output", help="A .svg or .png file.")],
    dark: Annotated[bool, typer.Option("--dark", help="Use the dark theme.")] = False,
) -> None:
    """Save a picture of the graph."""
    from ikun.cli.arguments import check_output
    from ikun.cli.qt import require_qt
    from ikun.model.document.file import load

    graph = load(file)
    check_output(output, graph)
    require_qt(window=False)
    from ikun.gui import picture

    picture.draw(graph, output, dark)


@app.command()
def doctor(
    on: On = None,
    json: Annotated[Path | None, typer.Option("--json", metavar="PATH", help="Also save the report there.")] = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run only this case, or those that match, as in '*scan*'.")
    ] = None,
) -> None:
    """Check that a device gives right answers, and how fast it is."""
    from ikun.cli import doctoring

    doctoring.run(on, json, case or [])


@app.command()
def devices() -> None:
    """List the devices, and what each missing one needs."""
    from ikun.runtime import DEVICES

    say(table([(name, device.summary, device.lacks() or "ready") for name, device in DEVICES.items()]))
