from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import tifffile

from isostain.errors import InputError
from isostain.io import find_inputs, is_slide
from isostain.io.files.discovery import make_distinct_names


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def find_relative_paths(*paths):
    return [relative.as_posix() for _, relative in find_inputs(paths)]


def test_directory_walk_is_sorted_and_skips_non_inputs(tmp_path):
    expected = ["a.JPG", "a.png", "b/é x.SVS", "c.mrxs", "d.vms", "z.tiff"]
    ignored = [".DS_Store", "._a.png", "Thumbs.db", "notes.txt", ".cache/a.png", "__MACOSX/a.png", "png"]
    touch_files(
        tmp_path,
        *reversed(expected),
        *ignored,
        "c/Data0000.dat",
        "c/preview.jpg",
        "d(1,0).jpg",
        "d_macro.jpg",
    )
    assert find_inputs([tmp_path]) == [(tmp_path / name, Path(name)) for name in expected]


def test_relative_paths_are_unique_among_inputs(tmp_path):
    touch_files(tmp_path, "a/tiles/x.png", "b/tiles/x.png", "b/y.png")
    assert find_relative_paths(tmp_path / "a/tiles/x.png", tmp_path / "b/y.png") == ["x.png", "y.png"]
    assert find_relative_paths(tmp_path / "a/tiles", tmp_path / "b/y.png") == ["tiles/x.png", "y.png"]
    assert find_relative_paths(tmp_path / "a/tiles", tmp_path / "b/tiles") == [
        "a/tiles/x.png",
        "b/tiles/x.png",
    ]
    assert find_relative_paths(*sorted(tmp_path.glob("*/tiles/x.png"))) == ["a/tiles/x.png", "b/tiles/x.png"]


def test_repeated_arguments_and_symlink_loops_yield_no_duplicates(tmp_path):
    touch_files(tmp_path, "a/x.png")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    assert find_relative_paths(tmp_path / "a", tmp_path / "a/x.png", tmp_path / "a") == ["a/x.png"]


def test_missing_input_error_names_path(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png: No such file"):
        find_inputs([tmp_path / "gone.png"])


def test_dicom_series_counts_as_one_input(data):
    files = sorted((data / "slides").glob("dicom-*/*"))
    assert len(files) == 5 and len(find_inputs(files)) == 2
    assert len(find_inputs([data / "slides/dicom-cmu-jpeg"])) == 1


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (256, {}, False),
        (256, {"tile": (64, 64)}, False),
        (5000, {}, False),
        (5000, {"tile": (256, 256)}, True),
        (9000, {}, True),
        (9000, {"dtype": np.uint16}, False),
    ],
)
def test_is_slide_uses_tiff_size_tiling_and_dtype(tmp_path, size, options, expected):
    tifffile.imwrite(tmp_path / "a.TIF", shape=(size, size, 3), **{"dtype": np.uint8} | options)
    assert is_slide(tmp_path / "a.TIF") is expected


def test_is_slide_uses_suffix_unless_file_is_valid_tiff(tmp_path):
    touch_files(tmp_path, "empty.tif")
    assert [is_slide(tmp_path / name) for name in ("a.NDPI", "a.png", "empty.tif")] == [True, False, False]


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ([r"C:\x\a.svs", r"D:\y\b.svs"], ["a.svs", "b.svs"]),
        ([r"C:\x\p\a.svs", r"c:\X\q\A.svs"], ["p/a.svs", "q/A.svs"]),
        ([r"C:\x\a.svs", r"D:\x\a.svs", r"\\nas\scans\a.svs"], ["C/x/a.svs", "D/x/a.svs", "nas/scans/a.svs"]),
    ],
)
def test_duplicate_names_are_disambiguated_between_windows_drives(paths, names):
    assert make_distinct_names(list(map(PureWindowsPath, paths))) == names
