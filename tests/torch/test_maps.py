import pickle

import numpy as np
import pytest
import torch
import webdataset as wds

from isostain import FallbackWarning, Normalizer, StainMap
from isostain.errors import InputError
from isostain.io import write_image
from isostain.torch import NormalizeStain, RandomStaining, StainJitter, slide_maps

NAMES = ["TCGA-01.A7", "leeds/case", "basel/case"]
MACENKO = Normalizer("macenko")


@pytest.fixture(scope="module")
def maps(stack):
    return dict(zip(NAMES, map(MACENKO.mapping, stack), strict=True))


@pytest.fixture(scope="module")
def map_directory(maps, tmp_path_factory):
    map_directory = tmp_path_factory.mktemp("maps")
    for name, mapping in maps.items():
        mapping.save(map_directory / f"{name}.map.json")
    return map_directory


def test_each_image_of_batch_uses_map_of_its_slide(maps, map_directory, stack, monkeypatch):
    monkeypatch.setattr(slide_maps, "_MAX_CACHED_MAPS", 2)
    slides = ["/scans/TCGA-01.A7.svs", "leeds/case", "/scans/basel/case.ome.tif"]
    image = torch.from_numpy(stack[0]).permute(2, 0, 1)
    batch = torch.utils.data.default_collate([{"image": image, "slide": slide} for slide in slides])
    expected = [mapping(stack[0]) for mapping in maps.values()]
    for source in (maps, map_directory):
        normalize = pickle.loads(pickle.dumps(NormalizeStain(source)))
        np.testing.assert_array_equal(normalize(batch)["image"].permute(0, 2, 3, 1), expected)
        np.testing.assert_array_equal(normalize(stack[:1], slide="TCGA-01.A7"), expected[:1])
    assert len(normalize.normalizer._cache) == 2


@pytest.mark.parametrize(
    ("slide", "cause"),
    [
        (None, "pass slide="),
        ("other.svs", "has no maps"),
        ("case.svs", "has 2 maps"),
        (NAMES[:2], "each of 3"),
    ],
)
def test_unknown_or_ambiguous_slide_is_rejected(maps, stack, slide, cause):
    with pytest.raises(InputError, match=cause):
        NormalizeStain(maps)({"image": stack, "slide": slide})


def test_directory_without_maps_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"NAME\.map\.json"):
        NormalizeStain(tmp_path)


@pytest.mark.parametrize("decoder", ["pil", "rgb8", "torchrgb"])
def test_webdataset_samples_are_mapped(maps, stack, decoder, tmp_path):
    with wds.TarWriter(path := str(tmp_path / "a.tar")) as sink:
        sink.write({"__key__": "0", "png": stack[0], "mask.png": stack[1], "json": {"slide": NAMES[1]}})
    (original,) = wds.WebDataset(path, shardshuffle=False).decode(decoder)
    normalize = NormalizeStain(maps, slide_key=lambda sample: sample["json"]["slide"])
    (sample,) = wds.WebDataset(path, shardshuffle=False).decode(decoder).map(normalize)
    out = sample["png"].permute(1, 2, 0) * 255 if decoder == "torchrgb" else sample["png"]
    np.testing.assert_allclose(np.asarray(out), maps[NAMES[1]](stack[0]), atol=0.51)
    np.testing.assert_array_equal(sample["mask.png"], original["mask.png"])
    with pytest.raises(InputError, match="decode it first"):
        StainJitter()(*wds.WebDataset(path, shardshuffle=False))


def test_staining_is_recovered_from_map(maps, stack):
    tile = MACENKO.transform(stack[0])
    for slide, mapping in zip(stack, maps.values(), strict=True):
        expected = Normalizer("macenko").fit(slide).transform(tile).astype(int)
        assert (
            np.abs(RandomStaining([mapping], MACENKO)(tile) - expected).mean()
            < np.abs(tile - expected).mean() / 3
        )


def test_saved_maps_take_precedence_over_images_in_directory(maps, stack, tmp_path):
    maps[NAMES[0]].save(tmp_path / "a.map.json")
    StainMap(status="it is pen").save(tmp_path / "b.map.json")
    write_image(tmp_path / "a.png", stack[1])
    with pytest.warns(FallbackWarning, match=r"b\.map\.json was left out: it is pen"):
        augment = RandomStaining(tmp_path, MACENKO)
    assert len(augment.stainings) == 1
    np.testing.assert_array_equal(augment(stack[2]), RandomStaining([maps[NAMES[0]]], MACENKO)(stack[2]))
