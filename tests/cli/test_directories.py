"""Input directories that contain earlier outputs, invalid files or unreadable subdirectories."""

import errno
import os
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import FallbackWarning, Normalizer, cli
from isostain.cohort import read_manifest
from isostain.errors import InputError, OutputError
from isostain.io import find_inputs, read_image, write_image
from isostain.network.training import gather
from isostain.phantom import phantom

TILES = ["a.png", "lab/b.png"]


@pytest.fixture(autouse=True)
def tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(TILES):
        write_image(f"t/{name}", phantom((128, 128), seed=seed).image)


def run_command(command):
    return CliRunner().invoke(cli.app, command.split())


def list_input_names(*paths):
    return [name.as_posix() for _, name in find_inputs(paths)]


@pytest.mark.filterwarnings("error::UserWarning")
def test_outputs_inside_input_directory_are_skipped_unless_explicit():
    for command in ("normalize t -o t/norm", "nuclei t -o t/nuc --mpp 0.5", "normalize t -o t/norm2"):
        assert run_command(command).exit_code == 0
    assert list(read_manifest("t/norm2").rows) == list_input_names("t") == list_input_names("t/norm") == TILES
    assert list_input_names("t", "t/norm") == ["t/a.png", "t/lab/b.png", "t/norm/a.png", "t/norm/lab/b.png"]
    assert list_input_names("t", "t/norm/lab") == ["t/a.png", "t/lab/b.png", "t/norm/lab/b.png"]
    assert list_input_names("t", "t/norm/a.png") == ["t/a.png", "t/lab/b.png", "a.png"]
    shutil.copy("t/a.png", "t/norm/own.png")
    assert list_input_names("t") == [*TILES, "norm/own.png"]


@pytest.mark.parametrize("directory", ["t", "t/lab"])
def test_inputs_are_found_when_outputs_share_their_directory(directory):
    assert run_command(f"nuclei {directory} -o {directory} --mpp 0.5").exit_code == 0
    assert list_input_names("t") == TILES
    Path("t").rename("moved")
    assert list_input_names("moved") == TILES


def test_skipped_outputs_warn_if_their_inputs_are_elsewhere():
    assert run_command("normalize t -o all/norm").exit_code == 0
    with pytest.warns(UserWarning, match="results in all.norm are skipped"):
        assert list_input_names("all") == []


@pytest.mark.parametrize("command", ["normalize t -o out --group-by ([ab])", "evaluate t -o out --mpp 0.5"])
def test_unreadable_directory_does_not_fail_other_inputs(command, monkeypatch):
    def scandir_with_denial(
        path, original_scandir=os.scandir
    ):  # chmod would not stop root, who runs some tests
        if str(path).endswith("unreadable"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_scandir(path)

    write_image("t/unreadable/a.png", read_image("t/a.png"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir_with_denial)
        result = run_command(command)
    assert result.exit_code == 1 and "error: unreadable" in result.output
    if command.startswith("normalize"):
        assert "2 normalized, 1 failed" in result.output
        assert run_command(command).exit_code == 0
        assert list(read_manifest("out").rows) == [*TILES, "unreadable/a.png"]


def test_fit_skips_invalid_file_in_directory_and_rejects_explicit_one():
    expected = Normalizer().fit(Path("t").glob("**/*.png")).reference.white
    Path("t/broken.png").write_bytes(b"\x89PNG")
    write_image("t/grey.png", np.zeros((64, 64), np.uint8))
    with pytest.warns(FallbackWarning, match="broken.png|grey.png") as warning_records:
        assert run_command("fit t -o lab.json").exit_code == 0
    assert len(warning_records) == 2
    assert Normalizer.load("lab.json").reference.white == pytest.approx(expected)
    assert "grayscale" in str(run_command("fit t/a.png t/grey.png -o other.json").exception)


def test_training_skips_invalid_file_in_directory_and_rejects_explicit_one():
    Path("t/broken.png").write_bytes(b"\x89PNG")
    with pytest.warns(FallbackWarning, match="broken.png"):
        assert len(gather("t")) == 2
    with pytest.raises(InputError, match=r"broken\.png"):
        gather(["t/a.png", "t/broken.png"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("nuclei t/a.png -o s.h5ad", "named like a file.* .geojson"),
        ("nuclei t/a.png -o n.JSON", "named like a file"),
        ("normalize t/a.png -o x.jp2", "named like a file.* .png"),
        ("normalize t -o x.png", "2 inputs need a directory"),
        ("evaluate t --mpp 0.5 -o report.html", "named like a file"),
        ("normalize t/a.png -o x.png --format jpg", "format is jpg.*ends in .png"),
    ],
)
def test_unsupported_output_file_name_creates_no_directory(command, message):
    with pytest.raises((InputError, OutputError), match=message):
        raise run_command(command).exception
    assert [path.name for path in Path().iterdir()] == ["t"]


@pytest.mark.parametrize(
    ("options", "expected_path"),
    [
        ("-o run.v2 --format jpeg", "run.v2/a.jpg"),
        ("-o 2024.01 --format JPG", "2024.01/a.jpg"),
        ("-o out --format tiff", "out/a.tif"),
        ("-o x.jpeg --format jpg", "x.jpeg"),
    ],
)
def test_dotted_directory_names_and_format_aliases_are_accepted(options, expected_path):
    assert run_command(f"normalize t/a.png {options}").exit_code == 0
    assert read_image(expected_path).shape == (128, 128, 3)


@pytest.mark.parametrize(("line", "skipped"), [(1, ""), (5, " (1 finished earlier)")])
def test_corrupt_manifest_reports_line_and_overwrite_recovers(line, skipped):
    assert run_command("normalize t -o out").exit_code == 0
    path = Path("out/normalize-manifest.jsonl")
    header, first, second = path.read_text().splitlines(keepends=True)
    lines = [header, first, first, first, second]
    lines[line - 1] = "{oops\n"
    path.write_text("".join(lines))
    with pytest.raises(InputError, match=f"damaged on line {line} .*--overwrite"):
        raise run_command("normalize t -o out").exception
    assert f"2 normalized{skipped}\n" in run_command("normalize t -o out --overwrite").output
    assert list(read_manifest("out").rows) == TILES


@pytest.mark.parametrize("command", ["normalize t", "evaluate t --mpp 0.5"])
def test_memory_error_is_not_reported_as_corruption(command, monkeypatch):
    def raise_memory_error(_):
        raise MemoryError

    monkeypatch.setattr(imagecodecs, "png_decode", raise_memory_error)
    result = run_command(f"{command} -o out")
    assert result.exit_code == 1
    assert "not enough memory to read" in result.output and "damaged" not in result.output


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "error: there is not enough memory"),
        (PermissionError(errno.EACCES, "Permission denied", "out"), "error: out: Permission denied"),
    ],
)
def test_system_errors_print_one_line(error, message, monkeypatch, capsys):
    def raise_error():
        raise error

    monkeypatch.setattr(cli, "app", raise_error)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.warnings, "showwarning", cli.warnings.showwarning)
    monkeypatch.setattr(cli.sys, "unraisablehook", cli.sys.unraisablehook)
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert message in capsys.readouterr().err
