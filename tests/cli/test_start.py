import subprocess
import sys

import numpy as np
from skimage.color import rgb2lab

from isostain.io import read_image


def test_help_loads_no_numerical_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "isostain", "--help"], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "normalize" in process.stdout
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "numba", "scipy", "onnxruntime", "torch", "matplotlib"}


def test_demo_reduces_color_variance_and_keeps_unrelated_file(tmp_path):
    def run_demo(*options):
        return subprocess.run(
            [sys.executable, "-m", "isostain", "demo", *options], cwd=tmp_path, capture_output=True, text=True
        )

    assert "isostain normalize" in run_demo().stdout
    before, after = (
        np.std([np.median(rgb2lab(tile), axis=(0, 1)) for tile in np.hsplit(row, 5)], axis=0).sum()
        for row in np.vsplit(read_image(tmp_path / "isostain-demo.png"), 2)
    )
    assert after < before / 3
    assert run_demo().returncode == 0
    (tmp_path / "isostain-demo.png").write_text("my notes")
    assert run_demo().returncode == 1
    assert (tmp_path / "isostain-demo.png").read_text() == "my notes"
    assert run_demo("--overwrite").returncode == 0


def test_suppressed_interrupt_still_stops_command():
    program = """
import contextlib, signal, sys, time
from isostain import cli

@cli.app.command()
def wait():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
    time.sleep(20)

cli.main()
"""
    assert subprocess.run([sys.executable, "-c", program, "wait"], capture_output=True).returncode == 130


def test_interrupt_dropped_in_finalizer_stops_command_during_exception_handling():
    program = """
import signal, time
from isostain import cli

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

@cli.app.command()
def wait():
    try:
        raise ValueError
    except ValueError:
        SignalOnDelete()
        time.sleep(20)

cli.main()
"""
    process = subprocess.run([sys.executable, "-c", program, "wait"], capture_output=True, text=True)
    assert process.returncode == 130 and "Exception ignored" not in process.stderr
