import numpy as np
import pytest
from PIL import Image

from ikun.runtime import DEVICES
from tests.runtime.graphs import document, node

DIMMED = document(
    {"image": "f32[h, w, 3]"},
    {"out": "image * gain"},
    node("g", "Symbol", name="gain", type="f32", sample={"value": 0.5}),
)


def test_run_takes_pictures_and_arrays_by_their_extensions(command, tmp_path):
    Image.new("RGB", (5, 4), (200, 100, 0)).save(tmp_path / "photo.png")
    np.save(tmp_path / "g.npy", np.float32(0.25))
    status, _, said = command("run g.json --on reference --inputs photo.png -o dim.png", DIMMED)
    assert status == 0 and "samples stand for gain" in said
    assert np.asarray(Image.open(tmp_path / "dim.png"))[3, 4].tolist() == [100, 50, 0]
    assert command("run g.json --on reference --inputs image=photo.png --inputs gain=g.npy -o o.npy", DIMMED)[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "o.npy")[0, 0] * 255, [50, 25, 0], rtol=1e-6)
    for arguments, wanted in (("photo.png -o photo.png", 1), ("nothing=photo.png", 2), ("gone.png", 1)):
        assert command(f"run g.json --on reference --inputs {arguments}", DIMMED)[0] == wanted


@pytest.mark.skipif(bool(DEVICES["cuda-sim"].lacks()), reason="needs the simulator")
def test_check_runs_every_entry_point_against_the_users_function(command, tmp_path):
    (tmp_path / "mine.py").write_text("def right(image, gain): return image * gain\ndef wrong(image): return image / 3")
    status, out, _ = command("check g.json --on cuda-sim --against mine.py:right", DIMMED)
    assert status == 0 and "Agrees with right on cuda-sim: all" in out and "as for 2^31 elements" in out
    status, out, said = command("check g.json --on cuda-sim --against mine.py:wrong", DIMMED)
    assert status == 1 and "They lie within [:, :, :]" in out and "Differs from wrong" in said
