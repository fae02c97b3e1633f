import csv
import tarfile
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np
import pytest
import webdataset
from PIL import Image
from typer.testing import CliRunner

from isostain import Normalizer
from isostain.cli import app
from isostain.cohort import normalize_files
from isostain.cohort.jobs import report
from isostain.errors import InputError
from isostain.io import write_image
from isostain.patches.stores import hdf5
from isostain.phantom import LABORATORIES, phantom

TILES = np.stack(
    [
        phantom((96, 96), seed=seed, staining=LABORATORIES[lab]).image
        for seed in range(3)
        for lab in ("blue", "red")
    ]
)
BACKGROUND, GRAY = np.full_like(TILES[0], 245), TILES[0][..., [1, 1, 1]]
MACENKO = Normalizer("macenko")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def run_normalize(arguments):
    return CliRunner().invoke(app, f"normalize {arguments} --method macenko".split())


def write_h5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def encode_pixels(pixels, image_format="png"):
    Image.fromarray(pixels).save(file := BytesIO(), image_format, quality=95)
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime, info.uname = len(data), 1234.5, "ann"
            tar.addfile(info, BytesIO(data))


def read_tar(path):
    with tarfile.open(path) as tar:
        assert {(member.mtime, member.uname) for member in tar} == {(1234.5, "ann")}
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_clam_file_shares_one_map_and_preserves_other_contents(monkeypatch):
    monkeypatch.setattr(hdf5, "_BLOCK_BYTES", 2 * TILES[0].nbytes)
    tiles, coords = TILES[::2], np.arange(6, dtype=np.int32).reshape(3, 2)
    with h5py.File("in/a.h5", "w") as file:
        imgs = file.create_dataset(
            "imgs", data=tiles, chunks=(1, 96, 96, 3), maxshape=(None, 96, 96, 3), compression="gzip"
        )
        imgs.attrs.update(wsi_name="a", patch_level=0)
        file.update({"coords": coords, "more/notes": "é", "alias": h5py.SoftLink("/coords")})
    before = Path("in/a.h5").read_bytes()
    assert normalize_files("in/a.h5", "b.hdf5", MACENKO).rows[0].details["patches"] == 3
    with h5py.File("b.hdf5") as file:
        imgs = file["imgs"]
        np.testing.assert_array_equal(imgs, MACENKO.mapping(list(tiles))(tiles))
        assert dict(imgs.attrs) == {"wsi_name": "a", "patch_level": 0}
        assert (imgs.compression, imgs.maxshape[0], file["more/notes"].asstr()[()]) == ("gzip", None, "é")
        np.testing.assert_array_equal(file["alias"], coords, strict=True)
    assert Path("in/a.h5").read_bytes() == before


def test_pcam_is_measured_per_patch_and_label_files_are_skipped():
    write_h5("in/test_x.h5", x=[*TILES, BACKGROUND, GRAY])
    write_h5("in/test_y.h5", y=np.zeros((8, 1, 1, 1), np.uint8))
    write_tar("in/notes.tar", {"a.txt": b"a"})
    result = run_normalize("in -o out --report")
    assert result.exit_code == 1, result.output
    assert "test_x.unchanged.csv lists its unnormalized patches (1)" in result.output
    assert "<option>test_x.h5</option>" in Path("out/report.html").read_text("utf-8")
    with h5py.File("out/test_x.h5") as file:
        np.testing.assert_array_equal(file["x"], [*MACENKO.transform(TILES), BACKGROUND, GRAY])
        assert file["isostain_status"][:].tolist() == [0] * 6 + [1, 2]
        assert h5py.check_enum_dtype(file["isostain_status"].dtype) == {
            "normalized": 0,
            "blank": 1,
            "unnormalized": 2,
        }
    (_, (patch, reason)) = csv.reader(Path("out/test_x.unchanged.csv").read_text("utf-8-sig").splitlines())
    assert (patch, "grayscale" in reason) == ("x[7]", True)
    assert "1 normalized (1 finished earlier)" in run_normalize("in -o out").output
    assert run_normalize("in -o out").exit_code == 1
    assert run_normalize("in -o out --keep-unnormalized").exit_code == 0


def test_other_jobs_skip_stores():
    write_h5("in/a.h5", x=TILES)
    write_image("in/b.png", TILES[0])
    result = CliRunner().invoke(app, ["tissue", "in", "-o", "out"])
    assert result.exit_code == 0, result.output


def test_webdataset_reads_the_normalized_shard():
    with webdataset.TarWriter("in/a.tar") as sink:
        for index, tile in enumerate(TILES):
            sink.write(
                {"__key__": f"s{index}", "png": tile, "mask.png": TILES[0], "cls": index, "json": {"i": 1}}
            )
    assert normalize_files("in", "out", MACENKO, workers=2).having("done")
    samples = list(webdataset.WebDataset("out/a.tar", shardshuffle=False).decode("rgb8"))
    np.testing.assert_array_equal([sample["png"] for sample in samples], MACENKO.transform(TILES))
    assert [(sample["__key__"], sample["cls"], sample["json"]) for sample in samples] == [
        (f"s{i}", i, {"i": 1}) for i in range(6)
    ]
    np.testing.assert_array_equal([sample["mask.png"] for sample in samples], [TILES[0]] * 6)


def test_tar_preserves_non_patch_members_exactly():
    image_members = {
        "a.jpg": encode_pixels(TILES[0], "jpeg"),
        f"{'é' * 120}/b.1.PNG": encode_pixels(TILES[1]),
        "../c.tif": encode_pixels(TILES[2], "tiff"),
    }
    other_members = {
        "a.png": encode_pixels(TILES[0]),
        "._a.jpg": b"mac",
        "d.png": encode_pixels(GRAY[..., 0]),
        "e.jpg": encode_pixels(BACKGROUND, "jpeg"),
    }
    members = {"a.png": b""} | image_members | other_members
    write_tar("in/a.tar", members)
    assert normalize_files("in/a.tar", "b.tar", MACENKO).rows[0].reason == ""
    outputs = read_tar("b.tar")
    assert list(outputs) == list(members)
    assert {name: outputs[name] for name in other_members} == other_members
    for name, data in image_members.items():
        before, after = Image.open(BytesIO(data)), Image.open(BytesIO(outputs[name]))
        assert after.format == before.format
        assert np.abs(MACENKO.transform(before) - np.array(after, int)).mean() < (
            3 if name == "a.jpg" else 0.01
        )
    assert sorted(path.name for path in Path().rglob("*")) == ["a.tar", "b.tar", "in"]


@pytest.mark.parametrize("group_by", ["folder", r"(\d)/"])
def test_tar_patches_are_grouped_by_slide(group_by):
    write_tar(
        "in/a.tar", {f"{index % 2}/{index}.png": encode_pixels(tile) for index, tile in enumerate(TILES)}
    )
    normalize_files("in", "out", MACENKO, group_by=group_by)
    outputs = np.array([Image.open(BytesIO(data)) for data in read_tar("out/a.tar").values()])
    for slide in (np.s_[::2], np.s_[1::2]):
        np.testing.assert_array_equal(outputs[slide], MACENKO.mapping(list(TILES[slide]))(TILES[slide]))


def test_unmeasurable_store_is_copied_only_if_blank_or_requested():
    write_h5("in/empty.h5", imgs=TILES[:0], coords=np.zeros((0, 2)))
    write_h5("in/blank.h5", imgs=[BACKGROUND], coords=[[0, 0]])
    write_h5("in/grey.h5", imgs=[GRAY], coords=[[0, 0]])
    assert [row.status for row in normalize_files("in", "out", MACENKO).rows] == [
        "blank",
        "blank",
        "fallback",
    ]
    assert Path("out/blank.h5").exists()
    assert not list(Path("out").glob("grey*"))
    assert run_normalize("in -o out --keep-unnormalized").exit_code == 0
    with h5py.File("out/grey.h5") as file:
        np.testing.assert_array_equal(file["imgs"], [GRAY])
        assert file["isostain_status"][:].tolist() == [2]


def test_tar_omits_samples_with_unnormalized_tissue():
    images = {
        "a.png": GRAY,
        "b.png": TILES[0],
        "c.1.png": TILES[1],
        "c.2.png": GRAY,
        "d.png": BACKGROUND,
        "e.png": GRAY,
    }
    members = {name: encode_pixels(pixels) for name, pixels in images.items()}
    members |= {f"{key}.cls": key.encode() for key in "abcde"}
    write_tar("in/a.tar", dict(sorted(members.items())))
    assert run_normalize("in -o out").exit_code == 1
    output_members = read_tar("out/a.tar")
    assert list(output_members) == ["b.cls", "b.png", "d.cls", "d.png"]
    assert (output_members["b.cls"], output_members["d.png"]) == (b"b", members["d.png"])
    rows = csv.DictReader(Path("out/a.unchanged.csv").read_text("utf-8-sig").splitlines())
    assert [row["patch"] for row in rows] == ["a.png", "c.1.png", "c.2.png", "e.png"]

    assert run_normalize("in -o out --keep-unnormalized").exit_code == 0
    output_members = read_tar("out/a.tar")
    statuses = [output_members.pop(f"{key}.isostain_status.txt") for key in "abcde"]
    assert statuses == [b"unnormalized", b"normalized", b"unnormalized", b"blank", b"unnormalized"]
    assert list(output_members) == sorted(members)
    assert output_members["a.png"] == members["a.png"]


@pytest.mark.parametrize("tile_count", [3, 24])  # fewer and more patches than the report samples
def test_report_matches_tar_patches_by_name_after_omissions(tile_count, monkeypatch):
    tiles = np.stack([GRAY, *(np.roll(TILES[index % 6], index, axis=0) for index in range(tile_count))])
    tiles[2] = GRAY
    write_tar("in/a.tar", {f"{index}.png": encode_pixels(tile) for index, tile in enumerate(tiles)})
    write_h5("in/b.h5", x=tiles)  # HDF5 keeps its unnormalized rows, so its indices stay aligned
    recorded_scores, score_cohort = [], report.score_cohort

    def record_scores(*args, **kwargs):
        recorded_scores.append(score_cohort(*args, **kwargs))
        return recorded_scores[-1]

    monkeypatch.setattr(report, "score_cohort", record_scores)
    assert "Report: " in run_normalize("in -o out --report").output
    assert len(read_tar("out/a.tar")) == len(tiles) - 2
    (scores,) = recorded_scores
    tar_scores, hdf5_scores = scores.values[:, 1]
    assert tar_scores["structure"] > 0.9
    assert tar_scores.tobytes() == hdf5_scores.tobytes()


def test_second_normalization_replaces_statuses():
    write_h5("in/a.h5", x=TILES[:2], isostain_status=[2, 2])
    write_tar("in/b.tar", {"a.png": encode_pixels(TILES[0]), "a.isostain_status.txt": b"unnormalized"})
    assert run_normalize("in -o out --keep-unnormalized").exit_code == 0
    with h5py.File("out/a.h5") as file, tarfile.open("out/b.tar") as tar:
        assert file["isostain_status"][:].tolist() == [0, 0]
        assert tar.getnames() == ["a.png", "a.isostain_status.txt"]
        assert tar.extractfile("a.isostain_status.txt").read() == b"normalized"


def write_truncated_tar(path, size):
    write_tar(path, {f"{index}.png": encode_pixels(tile) for index, tile in enumerate(TILES)})
    with tarfile.open(path) as tar:
        end = tar.getmembers()[3].offset + size
    Path(path).write_bytes(Path(path).read_bytes()[:end])


def write_virtual_dataset(path):
    write_h5("in/real.h5", x=TILES)
    layout = h5py.VirtualLayout(TILES.shape, np.uint8)
    layout[:] = h5py.VirtualSource("in/real.h5", "x", TILES.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize(
    ("name", "write_store", "cause"),
    [
        (
            "a.h5",
            lambda path: write_h5(path, x=TILES.transpose(0, 3, 1, 2)),
            "x has shape (6, 3, 96, 96); expected",
        ),
        ("a.h5", lambda path: write_h5(path, imgs=TILES[..., 0]), "imgs has shape (6, 96, 96)"),
        ("a.h5", lambda path: write_h5(path, coords=[[0, 0]]), "it holds ['coords']"),
        ("a.h5", lambda path: write_h5(path, x=TILES.astype(np.float32)), "divide by 255"),
        ("a.h5", lambda path: write_h5(path, x=h5py.ExternalLink("real.h5", "x")), "data elsewhere"),
        ("a.h5", write_virtual_dataset, "data elsewhere"),
        ("a.h5", lambda path: Path(path).write_bytes(b"text"), "damaged"),
        ("a.h5.gz", lambda path: Path(path).write_bytes(b""), "gunzip"),
        ("a.tar", lambda path: write_tar(path, {"a.npy": b"1"}), "no color images"),
        ("a.tar", lambda path: write_tar(path, {"b.png": encode_pixels(TILES[0])[:999]}), "b.png is damaged"),
        ("a.tar", lambda path: write_truncated_tar(path, 0), "truncated"),
        ("a.tar", lambda path: write_truncated_tar(path, 3000), "truncated"),
    ],
)
def test_invalid_store_fails_with_its_name_and_no_output(name, write_store, cause):
    write_store(f"in/{name}")
    (row,) = normalize_files(f"in/{name}", "out", MACENKO).having("failed")
    assert cause in row.reason
    assert name in row.reason
    assert not list(Path("out").rglob("a.*"))


def test_store_format_conversion_is_rejected():
    write_h5("in/a.h5", x=TILES)
    with pytest.raises(InputError, match="keeps its format"):
        normalize_files("in/a.h5", "a.tar")
