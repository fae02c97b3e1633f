import multiprocessing
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from isostain import FallbackWarning, Normalizer, StainMap, extract_patches
from isostain.errors import InputError
from isostain.maps.stain_map import BLANK
from isostain.torch import SlidePatches


@pytest.fixture(scope="module")
def cohort(make_slide, pixels, normalizer, tmp_path_factory):
    """Slides in `in`, and their extracted patches in `out`."""
    directory = tmp_path_factory.mktemp("cohort")
    make_slide(directory / "in/a.tiff")
    make_slide(directory / "in/blank.tiff", pixels[:, 640:])
    make_slide(directory / "in/lab/b.tiff", (pixels[::-1] * 0.9).astype(np.uint8), mpp=0.25)
    extract_patches(directory / "in", directory / "out", normalizer, size=96, save_maps=True)
    return directory


def assert_batches_match_files(batches, cohort, read_patch_file):
    files = [read_patch_file(cohort / f"out/{name}.h5") for name in ("a", "lab/b")]
    coords, images = (np.concatenate([contents[index] for contents in files]) for index in (0, 1))
    assert np.array_equal(torch.cat([batch["image"] for batch in batches]).permute(0, 2, 3, 1), images)
    assert np.array_equal(torch.cat([batch["coords"] for batch in batches]), coords)
    names = [name for batch in batches for name in batch["slide"]]
    assert names == ["a"] * len(files[0][0]) + ["lab/b"] * len(files[1][0])


@pytest.mark.parametrize(
    "start_method", [None, *sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))]
)
def test_data_loader_matches_extracted_patches(cohort, normalizer, read_patch_file, start_method):
    dataset = SlidePatches(cohort / "in", normalizer, size=96, max_open=1)
    assert dataset[-1]["slide"] == "lab/b"  # so a slide is open when the workers start
    workers = {None: 0, "fork": 2, "spawn": 1}[start_method]
    assert_batches_match_files(
        list(
            torch.utils.data.DataLoader(dataset, 7, num_workers=workers, multiprocessing_context=start_method)
        ),
        cohort,
        read_patch_file,
    )
    assert (dataset.names, dataset.counts[1]) == (["a", "blank", "lab/b"], 0)
    assert sum(1 for _ in dataset) == len(dataset)


def test_saved_coordinates_and_maps_skip_measurement(cohort, read_patch_file, monkeypatch):
    monkeypatch.delattr(Normalizer, "measure")
    monkeypatch.delattr("isostain.patches.tiling.find_tissue")
    dataset = SlidePatches(cohort / "in", size=96, coords=cohort / "out", maps=cohort / "out")
    assert_batches_match_files(list(torch.utils.data.DataLoader(dataset, 7)), cohort, read_patch_file)


def test_precomputed_map_no_normalization_and_transform(slide_path, pixels):
    inverse = StainMap.from_function(lambda rgb: 1 - rgb)
    assert np.array_equal(
        SlidePatches(slide_path, inverse)[0]["image"].permute(1, 2, 0), 255 - pixels[:224, :224]
    )
    unnormalized = SlidePatches([slide_path], normalize=False, transform=lambda image: image[0])
    assert np.array_equal(unnormalized[0]["image"], pixels[:224, :224, 0])


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="counts open files as Linux shows them")
def test_open_file_count_and_pickle_size_are_bounded(
    slide_path, normalizer, write_coords, tmp_path, monkeypatch
):
    for slide_index in range(12):
        shutil.copy(slide_path, tmp_path / f"{slide_index}.tiff")
        write_coords(tmp_path / f"{slide_index}.h5", [[0, 0], [99, 99]], patch_size=224)

    def count_open_slides():
        return sum(link.resolve().parent == tmp_path for link in Path("/proc/self/fd").iterdir())

    dataset = SlidePatches(tmp_path, normalizer, coords=tmp_path, max_open=3)
    monkeypatch.delattr(Normalizer, "measure")
    for index in np.random.default_rng(0).permutation(24):
        assert torch.equal(dataset[index]["image"], dataset[index % 2]["image"])
        assert 0 < count_open_slides() <= 3
    assert len(pickle.dumps(dataset)) < 100_000  # one LUT takes 575,000
    del dataset
    assert count_open_slides() == 0


def test_unmeasurable_slide_is_reported_by_name(make_slide, pixels, tmp_path):
    make_slide(tmp_path / "grey.tiff", pixels[..., [1, 1, 1]])
    make_slide(tmp_path / "stained.tiff")
    with pytest.raises(InputError, match=r"1 of 2 slides.*keep_unnormalized=True.*\n  grey: .*grayscale"):
        SlidePatches(tmp_path, min_tissue=0)
    with pytest.warns(FallbackWarning, match="grey was left unchanged"):
        dataset = SlidePatches(tmp_path, min_tissue=0, keep_unnormalized=True)
    assert [status.kind for status in dataset.statuses] == ["fallback", "measured"]
    assert np.array_equal(dataset[0]["image"].permute(1, 2, 0), pixels[:224, :224, [1, 1, 1]])


def test_unmeasured_map_requires_keep_unnormalized(slide_path, tmp_path):
    for mapping in (StainMap(status="it is pen"), StainMap(status=BLANK)):
        mapping.save(tmp_path / f"{slide_path.stem}.map.json")
        for options in ({"normalizer": mapping}, {"maps": tmp_path}):
            with pytest.raises(InputError, match="keep_unnormalized=True"):
                SlidePatches(slide_path, **options)


def test_blank_patches_are_kept(cohort):
    dataset = SlidePatches(cohort / "in/blank.tiff", size=96, min_tissue=0)
    assert len(dataset) > 0 and dataset.statuses[0].kind == "blank"


def test_mpp_that_contradicts_the_slide_needs_force_mpp(make_slide, pixels, tmp_path):
    path = make_slide(tmp_path / "a.tiff", mpp=0.499)
    with pytest.raises(InputError, match=r"a\.tiff states 0\.499.*force_mpp=True"):
        SlidePatches(path, mpp=0.25)
    assert len(SlidePatches(path, mpp=0.5, normalize=False)) > 0
    forced = SlidePatches(path, mpp=0.25, force_mpp=True, patch_mpp=0.25, normalize=False)
    assert np.array_equal(forced[0]["image"].permute(1, 2, 0), pixels[:224, :224])
    assert SlidePatches(path, mpp=0.25, force_mpp=True).statuses[0].measured


def test_invalid_input_is_rejected_at_construction(cohort, make_slide, write_coords, tmp_path):
    outside = write_coords(tmp_path / "a.h5", [[5000, 0]], patch_size=224)
    for slides, options, message in [
        (make_slide(tmp_path / "x.tiff", mpp=None), {}, "x.tiff states no pixel size"),
        (cohort / "in/a.tiff", {"coords": outside}, "lie outside"),
        (cohort / "in/a.tiff", {"coords": np.zeros((1, 2))}, "expected the path"),
        (cohort / "in", {"coords": outside}, "pass a directory"),
        (cohort / "in", {"maps": tmp_path}, "a.tiff: it has no map"),
        (cohort / "in", {"maps": cohort / "out", "normalize": False}, "only one of"),
        (cohort / "in/blank.tiff", {}, "no patch"),
        ([], {}, "no slides"),
    ]:
        with pytest.raises(InputError, match=message):
            SlidePatches(slides, **options)


def test_map_of_different_slide_with_same_name_is_rejected(cohort, make_slide, pixels, tmp_path):
    path = make_slide(tmp_path / "a.tiff", pixels[::-1])
    with pytest.raises(InputError, match="measured from another file"):
        SlidePatches(path, size=96, maps=cohort / "out")


def test_slide_modified_after_measurement_is_rejected(make_slide, pixels, tmp_path):
    dataset = SlidePatches(make_slide(tmp_path / "a.tiff"), size=96)
    make_slide(tmp_path / "a.tiff", pixels[::-1])
    with pytest.raises(InputError, match="modified"):
        dataset[0]
