"""Type variables in the editor."""

from ikun.model.editing.settings import set_setting
from tests.model.graphs import program_graph


def test_typing_a_variable_makes_it_and_the_samples_pane_picks_its_type(studio):
    studio.open(program_graph("x * 2", x="f32[n]"), "Preview")
    with studio.document.edit("Set type") as edit:
        set_setting(edit, "x", "type", "T[..., N]")
    studio.settle()
    assert studio.document.graph.data["types"] == {"T": ["f32", "bf16", "f16"]}
    assert studio.document.types["out"] == "f32[..., N]"
    samples = studio.panes.preview.samples
    samples.controls["T", "type"].textActivated.emit("bf16")
    studio.settle()
    assert studio.document.types["out"] == "bf16[..., N]"
    studio.type_into(samples.controls["T", "choices"], "i32, f33")
    assert "f33" in samples.banner.label.text() and studio.document.types["out"] == "bf16[..., N]"
    studio.type_into(samples.controls["T", "choices"], "i32, f32")
    assert studio.document.types["out"] == "i32[..., N]"
    studio.document.undo_stack.undo()
    assert studio.document.graph.data["types"] == {"T": ["bf16", "f32", "f16"]}
