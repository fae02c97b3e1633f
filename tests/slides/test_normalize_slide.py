import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from isostain import FallbackWarning, Normalizer, StainMap, normalize_slide
from isostain.errors import InputError, OutputError
from isostain.io import Slide, open_slide
from isostain.methods import METHODS
from isostain.phantom import phantom

MIN_PSNR = {"jpeg": 36, "jpeg-small": 28, "lossless": np.inf}
OPENSLIDE_CHUNK_SIZE = 4096


def compute_psnr(a, b):
    error = np.mean((a.astype(float) - b) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf


def downsample_by_4(image):
    box = (0, 0, image.shape[1] // 4 * 4, image.shape[0] // 4 * 4)
    return np.asarray(Image.fromarray(image).reduce(4, box))


def read_levels(path):
    with tifffile.TiffFile(path) as tiff:
        return [level.asarray() for level in tiff.series[0].levels]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, slide_path, stain_map):
    directory = tmp_path_factory.mktemp("outputs")
    paths = {directory / f"{codec}.{suffix}": codec for codec in MIN_PSNR for suffix in ("ome.tif", "svs")}
    for path, codec in paths.items():
        normalize_slide(slide_path, path, stain_map, compression=codec)
    return paths


def check_levels(levels, expected, codec):
    assert [level.shape for level in levels] == [(1101, 1331, 3), (275, 332, 3)]
    assert compute_psnr(levels[0], expected) >= MIN_PSNR[codec]
    assert compute_psnr(levels[1], downsample_by_4(expected)) >= MIN_PSNR[codec] - 4  # its detail is finer


def test_tifffile_reopens(outputs, pixels, stain_map):
    for path, codec in outputs.items():
        check_levels(read_levels(path), stain_map(pixels), codec)
        with tifffile.TiffFile(path) as tiff:
            assert tiff.series[0].kind == ("svs" if path.suffix == ".svs" else "ome")


def test_openslide_reopens(outputs, pixels, stain_map):
    for path, codec in outputs.items():
        with openslide.OpenSlide(path) as slide:
            levels = [slide.read_region((0, 0), i, size) for i, size in enumerate(slide.level_dimensions)]
            check_levels([np.asarray(level.convert("RGB")) for level in levels], stain_map(pixels), codec)
            assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.499)
            if path.suffix == ".svs":
                assert slide.properties["openslide.objective-power"] == "20"
                assert list(slide.associated_images) == ["thumbnail"]
                thumbnail = slide.associated_images["thumbnail"].convert("RGB")
                assert (
                    compute_psnr(np.asarray(thumbnail), levels[1].convert("RGB").resize(thumbnail.size)) > 30
                )


def test_isostain_reopens(outputs, pixels, stain_map):
    for path, codec in outputs.items():
        with open_slide(path) as slide:
            check_levels(
                [slide.read(i, 0, 0, *size) for i, size in enumerate(slide.canvas)], stain_map(pixels), codec
            )
            assert slide.mpp == 0.499


def test_bio_formats_reopens(outputs, pixels, stain_map):
    jar = os.environ.get("ISOSTAIN_BIOFORMATS_JAR")
    if not jar:
        pytest.skip("ISOSTAIN_BIOFORMATS_JAR does not name bioformats_package.jar; the test also needs a JDK")
    command = ["java", "-cp", jar, Path(__file__).with_name("Reopen.java"), *outputs]
    rows = [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]
    for path, codec in outputs.items():
        levels = []
        for _, reader, mpp, width, height, interleaved in (row for row in rows if row[0] == str(path)):
            assert (reader, mpp) == ("Aperio SVS" if path.suffix == ".svs" else "OME-TIFF", "0.499")
            assert interleaved == "false"
            planes = np.fromfile(f"{path}.{len(levels)}.raw", np.uint8).reshape(3, int(height), int(width))
            levels.append(planes.transpose(1, 2, 0))
        check_levels(levels, stain_map(pixels), codec)


def test_outputs_contain_no_patient_metadata(outputs):
    for path in outputs:
        assert b"Jane Doe" not in path.read_bytes()
        with tifffile.TiffFile(path) as tiff:
            assert not any(page.iccprofile or page.shape[0] == 99 for page in tiff.pages)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_equals_its_map_on_the_whole_image(tmp_path, slide_path, pixels, method):
    mapping = normalize_slide(
        slide_path, tmp_path / "out.ome.tif", Normalizer(method), compression="lossless"
    )
    written = read_levels(tmp_path / "out.ome.tif")[0].astype(int)
    assert mapping.status.measured and np.abs(written - pixels).mean() > 1
    assert np.abs(written - mapping(pixels)).max() <= (1 if mapping.margin else 0)


def test_margin_and_alignment_leave_no_seam(tmp_path, slide_path, pixels, spatial_map):
    normalize_slide(slide_path, tmp_path / "out.tif", spatial_map, compression="lossless")
    np.testing.assert_array_equal(read_levels(tmp_path / "out.tif")[0], spatial_map(pixels))


@settings(max_examples=8)
@given(long_size=st.integers(1, 20_000), short_size=st.integers(1, 70), tall=st.booleans())
@example(long_size=1, short_size=1, tall=False)
@example(long_size=16_386, short_size=17, tall=True)
@example(long_size=16_389, short_size=4, tall=False)
@example(long_size=66_000, short_size=65, tall=False)
def test_each_level_is_block_mean_of_previous_level(tmp_path_factory, long_size, short_size, tall):
    directory = tmp_path_factory.mktemp("sizes")
    image = np.random.default_rng(long_size).integers(
        0, 256, (long_size, short_size, 3) if tall else (short_size, long_size, 3), np.uint8
    )
    image[: len(image) // 2, : image.shape[1] // 2] = 240
    tifffile.imwrite(directory / "in.tif", image, photometric="rgb")
    for name in ("out.ome.tif", "out.svs"):
        normalize_slide(directory / "in.tif", directory / name, StainMap(), compression="lossless")
        expected = image
        with openslide.OpenSlide(directory / name) as slide, tifffile.TiffFile(directory / name) as tiff:
            pages = [page for page in tiff.pages if page.is_tiled]
            for level, size in enumerate(slide.level_dimensions):
                np.testing.assert_array_equal(pages[level].asarray(), expected)
                # OpenSlide reads in chunks. It rounds their origins to level-0 pixels, and then interpolates.
                is_aligned = (OPENSLIDE_CHUNK_SIZE * slide.level_downsamples[level]).is_integer()
                exact = np.s_[:] if is_aligned else np.s_[:OPENSLIDE_CHUNK_SIZE, :OPENSLIDE_CHUNK_SIZE]
                region = np.asarray(slide.read_region((0, 0), level, size).convert("RGB"))
                np.testing.assert_array_equal(region[exact], expected[exact])
                expected = downsample_by_4(expected) if min(size) >= 4 else None
        assert max(size) <= 1024 or min(size) < 4


def test_large_slide_maps_every_color_exactly(tmp_path, stain_map):
    colors = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    tifffile.memmap(tmp_path / "in.tif", shape=(8192, 8192, 3), dtype=np.uint8)[:4096, :4096] = colors
    normalize_slide(tmp_path / "in.tif", tmp_path / "out.tif", stain_map, compression="lossless")
    with open_slide(tmp_path / "out.tif") as slide:
        assert np.array_equal(slide.read(0, 0, 0, 4096, 4096), stain_map(colors))


def test_output_bytes_do_not_depend_on_worker_count(tmp_path, slide_path):
    for workers in (1, 5):
        normalize_slide(slide_path, tmp_path / f"{workers}.ome.tif", workers=workers)
    assert (tmp_path / "1.ome.tif").read_bytes() == (tmp_path / "5.ome.tif").read_bytes()


def test_scanner_slide_is_cropped_to_bounds(tmp_path, leica, stain_map):
    normalize_slide(
        leica[0], tmp_path / "out.ome.tif", stain_map, compression="lossless", mpp=0.25, force_mpp=True
    )
    with open_slide(tmp_path / "out.ome.tif") as slide:
        np.testing.assert_array_equal(slide.read(0, 0, 0, *slide.canvas[0]), stain_map(leica[1]))
        assert slide.mpp == 0.25


def test_blank_tiles_are_stored_once(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", np.full((4200, 4200, 3), 243, np.uint8), tile=(256, 256))
    assert normalize_slide(tmp_path / "in.tif", tmp_path / "out.ome.tif").status.blank
    assert (tmp_path / "out.ome.tif").stat().st_size < 20_000
    assert [np.unique(level).tolist() for level in read_levels(tmp_path / "out.ome.tif")] == [[243]] * 3


def test_blank_blocks_are_not_mapped_again(tmp_path, spatial_map, monkeypatch):
    blank = np.full((200, 9000, 3), 243, np.uint8)
    tifffile.imwrite(tmp_path / "in.tif", blank)
    expected, apply, calls = spatial_map(blank), spatial_map.apply, []
    monkeypatch.setattr(spatial_map, "apply", lambda *args: calls.append(args) or apply(*args))
    normalize_slide(tmp_path / "in.tif", tmp_path / "out.tif", spatial_map, compression="lossless", workers=1)
    np.testing.assert_array_equal(read_levels(tmp_path / "out.tif")[0], expected)
    assert len(calls) == 3  # of nine blocks: the first, an inner one and the last


def test_unmeasurable_slide_warns_once(tmp_path, pixels):
    gray = pixels[..., [1, 1, 1]]
    tifffile.imwrite(tmp_path / "in.tif", gray, tile=(256, 256))
    with pytest.warns(FallbackWarning, match=r"in\.tif was left unchanged") as caught:
        normalize_slide(
            tmp_path / "in.tif", tmp_path / "out.tif", compression="lossless", keep_unnormalized=True
        )
    assert len(caught) == 1 and caught[0].filename == __file__
    np.testing.assert_array_equal(read_levels(tmp_path / "out.tif")[0], gray)


def test_progress_increases_to_total(tmp_path, slide_path, stain_map):
    calls = []
    normalize_slide(slide_path, tmp_path / "out.tif", stain_map, progress=lambda *call: calls.append(call))
    assert len(calls) == 4 and calls == sorted(set(calls)) and calls[-1] == (1101 * 1331,) * 2


def test_existing_output_requires_overwrite_and_input_is_protected(tmp_path, slide_path, stain_map):
    source, output = shutil.copyfile(slide_path, tmp_path / "in.svs"), tmp_path / "out.svs"
    output.write_text("old")
    with pytest.raises(OutputError, match="exists"):
        normalize_slide(source, output, stain_map)
    assert output.read_text() == "old"
    normalize_slide(source, output, stain_map, overwrite=True)
    assert len(read_levels(output)) == 2
    (tmp_path / "link.svs").symlink_to(source)
    with pytest.raises(OutputError, match="is the input"):
        normalize_slide(tmp_path / "link.svs", source, stain_map, overwrite=True)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out.png", {}, "must end in"),
        ("out.tif", {"compression": "zip"}, "jpeg, jpeg-small, lossless"),
        ("out.tif", {"mpp": 40}, "mpp must be"),
        ("out.tif", {"workers": 0}, "workers"),
        ("out.tif", {"normalizer": "macenko"}, "expected a Normalizer"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, slide_path, name, options, cause):
    with pytest.raises((InputError, OutputError), match=cause):
        normalize_slide(slide_path, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_corrupt_tile_leaves_no_output(tmp_path, slide_path, stain_map):
    source = shutil.copyfile(slide_path, tmp_path / "in.svs")
    with tifffile.TiffFile(source) as tiff, source.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[25])
        file.write(bytes(100))
    with pytest.raises(InputError, match=r"in\.svs has a corrupt tile at x=240, y=960"):
        normalize_slide(source, tmp_path / "out.tif", stain_map, workers=2)
    assert list(tmp_path.iterdir()) == [source]


def test_interrupt_leaves_no_file_and_no_thread(tmp_path, slide_path, stain_map):
    threads = threading.active_count()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background jobs ignore it
    with pytest.raises(KeyboardInterrupt):
        normalize_slide(
            slide_path, tmp_path / "a.tif", stain_map, workers=3, progress=lambda *_: signal.raise_signal(2)
        )
    assert not list(tmp_path.iterdir()) and threading.active_count() == threads


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_is_reported_and_leaves_no_output(tmp_path):
    tile = imagecodecs.jpeg8_encode(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8), 20)
    options = {"shape": (16384, 16384, 3), "dtype": "u1", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "in.tif", iter([tile] * 64**2), **options)
    command = [Path(sys.executable).with_name("isostain"), "normalize", "in.tif", "-o", "out.ome.tif"]
    with subprocess.Popen([*command, "--workers", "2"], cwd=tmp_path, stderr=subprocess.PIPE) as run:
        while run.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".partial*")):
            time.sleep(0.02)
        run.terminate()
        assert b"interrupted" in run.communicate()[1] and run.returncode == 130
    assert list(tmp_path.iterdir()) == [tmp_path / "in.tif"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("max_file_bytes", [500, 200_000])
def test_file_size_limit_leaves_no_output(tmp_path, slide_path, stain_map, max_file_bytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Write the Numba cache before the limit applies.
    normalize_slide(slide_path, tmp_path / "warm.tif", stain_map)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(OutputError, match=r"cannot write .*out\.tif: File too large"):
            normalize_slide(slide_path, tmp_path / "out.tif", stain_map)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [tmp_path / "warm.tif"]


def test_default_compression_psnr_on_noise(tmp_path):
    noise = np.random.default_rng(0).integers(30, 226, (512, 512, 3), np.uint8)
    tifffile.imwrite(tmp_path / "in.tif", noise)
    normalize_slide(tmp_path / "in.tif", tmp_path / "out.tif", StainMap())
    assert compute_psnr(read_levels(tmp_path / "out.tif")[0], noise) >= 36


def test_default_compression_psnr_on_real_tissue(tmp_path, data):
    image_paths = sorted((data / "train").glob("*/*"))[::14]
    for source in [data / "slides/CMU-1-Small-Region.svs", *image_paths]:
        mapping = normalize_slide(source, tmp_path / "out.tif", overwrite=True)
        with open_slide(source) as slide:
            expected = mapping(slide.read(0, 0, 0, *slide.canvas[0]))
        assert compute_psnr(read_levels(tmp_path / "out.tif")[0], expected) >= 36, source


def test_single_worker_also_measures_on_one_thread(tmp_path, monkeypatch):
    def record_thread_and_read(self, *region, original_read=Slide.read):
        threads.add(threading.get_ident())
        return original_read(self, *region)

    threads, normalizer = set(), Normalizer(workers=4)
    tifffile.imwrite(tmp_path / "in.svs", phantom((600, 600)).image, tile=(256, 256))
    monkeypatch.setattr(Slide, "read", record_thread_and_read)
    normalize_slide(tmp_path / "in.svs", tmp_path / "out.svs", normalizer, workers=1)
    assert threads == {threading.get_ident()} and normalizer.workers == 4


def test_openslide_reads_every_level(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", np.full((80, 17000, 3), 243, np.uint8))
    for name in ("out.ome.tif", "out.svs"):
        normalize_slide(tmp_path / "in.tif", tmp_path / name, StainMap())
        with openslide.OpenSlide(tmp_path / name) as slide:
            assert [width for width, _ in slide.level_dimensions] == [17000, 4250, 1062, 265]


def test_tags_ascend_as_libtiff_requires(outputs):
    for path in outputs:
        with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
            for page in tiff.pages:
                file.seek(page.offset)
                count = int.from_bytes(file.read(8), "little")
                codes = [int.from_bytes(file.read(20)[:2], "little") for _ in range(count)]
                assert codes == sorted(set(codes))
                assert path.suffix != ".svs" or page.tags["NewSubfileType"].value == 0
