import sys
from pathlib import Path

import numpy as np
import pytest

from isostain import Normalizer
from isostain.cli import main
from isostain.io import read_image, write_image
from isostain.phantom import LABORATORIES, phantom


@pytest.fixture(scope="module")
def images():
    return {lab: phantom((160, 160), staining=LABORATORIES[lab]).image for lab in ("blue", "red", "faded")}


@pytest.fixture
def run_normalize(images, tmp_path, monkeypatch, capsys):
    """Run the command in a directory of three images and lab.json, and return its exit status and output."""
    monkeypatch.chdir(tmp_path)
    for lab, image in images.items():
        write_image(f"{lab}.png", image)
    Normalizer("macenko").fit("red.png").save("lab.json")

    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["isostain", "normalize", *arguments.split()])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, "".join(capsys.readouterr())

    return run_command


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", Normalizer),
        ("--template red.png --template faded.png", lambda: Normalizer().fit(["red.png", "faded.png"])),
        ("--reference lab.json", lambda: Normalizer("macenko").fit("red.png")),
        (
            "--reference lab.json --method macenko --set protect-glass=true",
            lambda: Normalizer.load("lab.json"),
        ),
        (
            "--method reinhard --set white=250 --template red.png",
            lambda: Normalizer("reinhard", white=250).fit("red.png"),
        ),
    ],
)
def test_command_options_match_python_api(run_normalize, images, options, expected):
    assert run_normalize(f"blue.png -o out.png {options}") == (0, "1 normalized\nout.png\n")
    np.testing.assert_array_equal(read_image("out.png"), expected().transform(images["blue"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--reference lab.json --method dcgmm", "fitted with macenko"),
        ("--reference lab.json --template red.png", "give one of them"),
        ("--reference lab.json --set white=200", "another white"),
        ("--reference red.png", "not an isostain reference"),
        ("--method magic", "choose from"),
        ("--method macenko --model red.png", "no option 'model'"),
        ("--model red.png", "damaged"),
        ("--set white", "OPTION=VALUE"),
        ("--set workers=2", "no option 'workers'"),
        ("--set white=200 --set white=210", "twice"),
        ("--set white=bright", "bad option"),
        ("missing.png", "missing.png"),
    ],
)
def test_invalid_options_print_one_error_line(run_normalize, options, cause):
    status, output = run_normalize(f"blue.png -o out {options}")
    assert (status, output.count("\n")) == (1, 1)
    assert cause in output
    assert not Path("out").exists()


def test_template_is_never_overwritten(run_normalize, images):
    assert run_normalize("blue.png -o red.png --template red.png --overwrite")[0] == 1
    np.testing.assert_array_equal(read_image("red.png"), images["red"])


def test_summary_counts_and_lists_fallbacks_and_failures(run_normalize, images):
    gray = images["blue"][..., [1, 1, 1]]
    write_image("in/good.png", images["blue"])
    write_image("in/blank.png", np.full((64, 64, 3), 245, np.uint8))
    write_image("in/[red]grey.png", gray)
    Path("in/cut.png").write_bytes(Path("blue.png").read_bytes()[:500])
    status, output = run_normalize("in -o out --keep-unnormalized")
    assert status == 1
    assert "1 normalized, 1 blank, 1 left unchanged, 1 failed" in output
    assert "[red]grey.png was left unchanged" in output
    assert "cut.png failed" in output
    assert "blank.png" not in output
    np.testing.assert_array_equal(read_image("out/[red]grey.png"), gray)

    Path("in/cut.png").unlink()
    status, output = run_normalize("in -o out --keep-unnormalized")
    assert status == 0
    assert "(3 finished earlier)" in output


def test_save_maps_warns_for_images(run_normalize):
    status, output = run_normalize("blue.png -o out --save-maps")
    assert status == 0 and "wrote nothing" in output
