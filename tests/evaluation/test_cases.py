import numpy as np
import pytest
from PIL import Image

from isostain import IsostainError
from isostain.evaluation import find_cases
from isostain.evaluation.cases import read_mask

PLAIN_CSV = "image,group,mpp\nx/a.png,Liège,0.25\nb.png,2,0.5\n"


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "x").mkdir()
    for name in ("x/a.png", "b.png"):
        (tmp_path / name).touch()
    return tmp_path


def find_cases_from_csv(directory, text, encoding="utf-8", **options):
    (directory / "list.csv").write_bytes(text.encode(encoding))
    return find_cases(directory / "list.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace(",", "\t"),
        "sep=;\nImage;Laboratory;MPP (µm)\nx\\a.png;Liège;0,25\nb.png;2;0,5\n",
        "Slide,,\n,,\n" + PLAIN_CSV + ",,\n\n",
        'notes, File name ,lab,mpp,\n"two\nlines, here", "x/a.png",Liège\xa0,0.25,\n,b.png,2,5e-1\n',
    ],
)
@pytest.mark.filterwarnings("ignore:.*notes. ignored")
def test_csv_dialects_give_identical_cases(directory, text):
    actual = [(case.path, case.name, case.group, case.mpp) for case in find_cases_from_csv(directory, text)]
    assert actual == [
        (directory / "x/a.png", "x/a.png", "Liège", 0.25),
        (directory / "b.png", "b.png", "2", 0.5),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named image"),
        ("image,group\n", "no images"),
        ("image,clinic\nb.png,1\n", "no column named group.*'clinic'"),
        ("image,lab,scanner\nb.png,1,2\n", "'lab' and 'scanner'"),
        ("image,group\nx/a.png,1\nb.png,\n", "line 3: the group is empty"),
        ("image,group\nx/a.png,Lab\nb.png,lab\n", "line 3.*one spelling"),
        ("image,group\nb.png,1\n./b.png,2\n", "already listed on line 2"),
        ("image,group\nc.png,1\n", "line 2: cannot read.*c.png"),
        ("image,group,mpp\nb.png,1,0,25\n", "more cells than the header"),
        ("image,group,mpp\nb.png,1,40x\n", "must be a number"),
        ("image,group,mpp\nb.png,1,250\n", "got 250"),
        ('image,group\nb.png,"1\nx/a.png,2\n', "damaged"),
    ],
)
def test_invalid_csv_is_rejected_with_cause(directory, text, message):
    with pytest.raises(IsostainError, match=message):
        find_cases_from_csv(directory, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_csv_is_rejected(directory, encoding):
    with pytest.raises(IsostainError, match="CSV UTF-8"):
        find_cases_from_csv(directory, PLAIN_CSV, encoding)


def test_mpp_argument_fills_only_missing_pixel_sizes(directory):
    assert [case.mpp for case in find_cases_from_csv(directory, PLAIN_CSV.replace("0.5", ""), mpp=1)] == [
        0.25,
        1,
    ]


def test_directories_determine_groups_and_masks(cohort):
    cases = find_cases(cohort / "images", masks=cohort / "masks")
    assert [case.group for case in cases] == ["blue"] * 3 + ["faded"] * 3 + ["red"] * 3
    assert all(case.mask == cohort / "masks" / case.name for case in cases)
    assert len(find_cases(cohort, mpp=0.5)) == 18


def test_mask_is_not_reused_or_listed_as_image(cohort, directory):
    with pytest.raises(IsostainError, match="no masks named as blue/0"):
        find_cases(cohort / "images", masks=cohort / "masks" / "red")
    (directory / "masks").mkdir()
    for name in ("a.tif", "b.png"):
        (directory / "masks" / name).touch()
    assert [case.mask.name for case in find_cases(directory, masks=directory / "masks")] == ["b.png", "a.tif"]


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "LA"])
def test_read_mask_supports_every_image_mode(tmp_path, mode):
    mask = np.tri(5, 6, dtype=bool)
    Image.fromarray(mask).convert(mode).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", (5, 6, 3)) != 0, mask)


def test_read_mask_thresholds_antialiasing_and_rejects_invalid_masks(tmp_path):
    antialiased = Image.fromarray(np.array([[0, 30, 200, 255, 255, 255]], np.uint8))
    for name in ("soft.png", "soft.jpg"):
        antialiased.save(tmp_path / name)
    Image.new("RGB", (6, 1), "red").save(tmp_path / "red.png")
    assert read_mask(tmp_path / "soft.png", (1, 6)).tolist() == [[0, 0, 1, 1, 1, 1]]
    for name, shape, message in [
        ("soft.jpg", (1, 6), "JPEG"),
        ("red.png", (1, 6), "in color"),
        ("soft.png", (6, 1), "shape"),
    ]:
        with pytest.raises(IsostainError, match=message):
            read_mask(tmp_path / name, shape)


def test_find_cases_accepts_mpp_too_coarse_for_segmentation(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "list.csv").write_text("image,mpp\na.png,4\n")
    assert [case.mpp for case in find_cases(tmp_path, mpp=4) + find_cases(tmp_path / "list.csv")] == [4, 4]


@pytest.mark.parametrize("missing_value", ["NA", "N/A", "#N/A", "nan", "None", "<NA>"])
def test_missing_value_markers_are_empty_cells(directory, missing_value):
    (case,) = find_cases_from_csv(
        directory,
        f"image,group,mpp,mask\nb.png,1,{missing_value},{missing_value}\n" + ",".join([missing_value] * 4),
    )
    assert (case.mpp, case.mask) == (None, None)
    with pytest.raises(IsostainError, match=r"group is empty .* denotes a missing value"):
        find_cases_from_csv(directory, f"image,group\nb.png,{missing_value}\n")


def test_nfc_and_nfd_names_are_equivalent(directory):
    (directory / "masks").mkdir()
    for name in ("u\u0308.png", "masks/\xfc.png", "masks/b.png"):
        (directory / name).touch()
    cases = find_cases_from_csv(
        directory, "image,group\n\xfc.png,Z\xfcrich\nb.png,Zu\u0308rich\n", masks=directory / "masks"
    )
    assert {case.group for case in cases} == {"Z\xfcrich"}
    assert cases[0].path.exists() and cases[0].mask.exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "header",
    [
        "image_path,lab,pixel_size_um,mask_path",
        "Slide file,Site,µm/px,Nuclei mask file",
        "file,group,MPP_µm,masks",
    ],
)
def test_column_title_aliases_are_recognized(directory, header):
    (case,) = find_cases_from_csv(directory, f"{header}\nb.png,1,0.5,x/a.png\n")
    assert (case.mpp, case.mask) == (0.5, directory / "x/a.png")


def test_unknown_columns_are_listed_in_warning(directory):
    with pytest.warns(UserWarning, match="'resolution', 'truth' ignored"):
        find_cases_from_csv(directory, "image,group,resolution,truth\nb.png,1,0.5,x/a.png\n")
