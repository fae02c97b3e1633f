import os

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, uid

from isostain import find_tissue, normalize_slide, segment_slide
from isostain.errors import InputError, OutputError
from isostain.io import Level, open_slide
from isostain.phantom import phantom

RGB = np.random.default_rng(0).integers(0, 256, (300, 420, 3), np.uint8)
TISSUE = phantom((300, 420)).image


def read_level(slide, level=0):
    return slide.read(level, 0, 0, slide.levels[level].width, slide.levels[level].height)


def encode_jpeg2000(tile, mct=False):
    return imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=mct)


def convert_to_ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def make_dataset(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def write_dicom(
    path,
    pixels,
    series,
    syntax,
    *,
    image_type="VOLUME",
    sparse=False,
    factor=None,
    encode=encode_jpeg2000,
    frame_slice=slice(None),
    fragment_count=1,
    **attributes,
):
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, -height % 64), (0, -width % 64), (0, 0)))
    origins = [(x, y) for y in range(0, height, 64) for x in range(0, width, 64)][sparse:][frame_slice]
    tiles = [padded[y : y + 64, x : x + 64].copy() for x, y in origins]

    spacing = [0.0005 * (factor or 420 / width)] * 2
    dataset = make_dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=series,
        ImageType=["ORIGINAL", "PRIMARY", image_type, "NONE"],
        DimensionOrganizationType="TILED_SPARSE" if sparse else "TILED_FULL",
        PhotometricInterpretation="RGB",
        SharedFunctionalGroupsSequence=[
            make_dataset(
                PixelMeasuresSequence=[make_dataset(PixelSpacing=[f"{value:.6f}" for value in spacing])]
            )
        ],
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        Rows=64,
        Columns=64,
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        NumberOfFrames=len(tiles),
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
    )
    dataset.update(attributes)
    if sparse:
        positions = [
            make_dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1, RowPositionInTotalImagePixelMatrix=y + 1
            )
            for x, y in origins
        ]
        dataset.PerFrameFunctionalGroupsSequence = [
            make_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ]
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    if syntax.is_encapsulated:
        dataset.PixelData = pydicom.encaps.encapsulate(list(map(encode, tiles)), fragment_count)
    else:
        dataset.PixelData = b"".join(tile.tobytes() for tile in tiles)
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(
    "syntax",
    [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.JPEG2000Lossless],
    ids=["explicit", "implicit", "j2k"],
)
def test_series_is_read_as_pyramid_and_invalid_series_is_rejected(tmp_path, syntax):
    write_dicom(tmp_path / "a.dcm", RGB[:50, :50], "1.2.3", syntax, image_type="LABEL")
    write_dicom(tmp_path / "b.dcm", RGB[::2, ::2], "1.2.3", syntax)
    write_dicom(tmp_path / "c.dcm", RGB, "1.2.3", syntax)
    with open_slide(tmp_path) as slide:
        assert slide.levels == (Level(420, 300, 1), Level(210, 150, 2)) and slide.mpp == 0.5
        np.testing.assert_array_equal(read_level(slide), RGB)

    write_dicom(tmp_path / "other.dcm", 255 - RGB, "1.2.4", syntax)
    with open_slide(tmp_path / "a.dcm") as slide:
        np.testing.assert_array_equal(read_level(slide), RGB)
    with pytest.raises(InputError, match="2 DICOM series"):
        open_slide(tmp_path)
    os.truncate(tmp_path / "c.dcm", (tmp_path / "c.dcm").stat().st_size - 100)
    with pytest.raises(InputError, match=r"c\.dcm is truncated"):
        open_slide(tmp_path / "a.dcm")


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_missing_tiles_of_sparse_series_are_white(tmp_path, syntax):
    write_dicom(tmp_path / "a.dcm", RGB, "1.2.3", syntax, sparse=True)
    expected = RGB.copy()
    expected[:64, :64] = 255
    with open_slide(tmp_path / "a.dcm") as slide:
        np.testing.assert_array_equal(read_level(slide), expected)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("photometric", "encode"),
    [
        ("YBR_ICT", lambda tile: encode_jpeg2000(convert_to_ycbcr(tile))),  # as copied from Aperio
        ("YBR_FULL_422", lambda tile: encode_jpeg2000(convert_to_ycbcr(tile))),
        ("YBR_FULL", lambda tile: encode_jpeg2000(convert_to_ycbcr(tile))),
        ("YBR_ICT", lambda tile: encode_jpeg2000(tile, mct=True)),  # as the standard specifies
        ("YBR_RCT", lambda tile: encode_jpeg2000(tile, mct=True)),
        ("YBR_ICT", encode_jpeg2000),
    ],
)
def test_jpeg2000_decodes_to_rgb_for_any_photometric_interpretation(tmp_path, photometric, encode, sparse):
    options = {"encode": encode, "sparse": sparse, "PhotometricInterpretation": photometric}
    write_dicom(tmp_path / "a.dcm", TISSUE, "1.2.3", uid.JPEG2000, **options)
    with open_slide(tmp_path) as slide:
        np.testing.assert_allclose(read_level(slide)[64:], TISSUE[64:], atol=3)


@pytest.mark.parametrize("sparse", [False, True])
def test_padded_level_downsample_comes_from_pixel_spacing(tmp_path, sparse):
    base = RGB[:256, :320]
    for factor in (1, 2, 4, 8, 16):
        level = base[::factor, ::factor]
        padded = np.pad(level, ((0, -level.shape[0] % 64), (0, -level.shape[1] % 64), (0, 0)))
        options = {"factor": factor, "sparse": sparse and factor < 4}
        write_dicom(tmp_path / f"{factor}.dcm", padded, "1.2.3", uid.ExplicitVRLittleEndian, **options)
    with open_slide(tmp_path) as slide:
        assert slide.levels == tuple(
            Level(320 // factor, 256 // factor, factor) for factor in (1, 2, 4, 8, 16)
        )
        np.testing.assert_array_equal(read_level(slide, 4), base[::16, ::16])


def test_concatenated_instances_and_fragmented_frames_are_assembled(tmp_path):
    for name, frame_slice in (("a", slice(0, 20)), ("b", slice(20, None))):
        options = {
            "frame_slice": frame_slice,
            "fragment_count": 3,
            "ConcatenationFrameOffsetNumber": frame_slice.start,
        }
        write_dicom(tmp_path / f"{name}.dcm", RGB, "1.2.3", uid.JPEG2000Lossless, **options)
    with open_slide(tmp_path) as slide:
        np.testing.assert_array_equal(read_level(slide), RGB)
    (tmp_path / "b.dcm").unlink()
    with pytest.raises(InputError, match="lacks some of its tiles"):
        open_slide(tmp_path)


def test_focal_planes_in_separate_files_are_rejected(tmp_path):
    for name in "ab":
        write_dicom(tmp_path / f"{name}.dcm", RGB, "1.2.3", uid.ExplicitVRLittleEndian)
    with pytest.raises(InputError, match="focal planes"):
        open_slide(tmp_path)


def make_origin(x_mm):
    origin = Dataset()
    origin.XOffsetInSlideCoordinateSystem, origin.YOffsetInSlideCoordinateSystem = x_mm, 20
    return {"TotalPixelMatrixOriginSequence": [origin]}


@pytest.mark.parametrize(
    ("pixels", "options", "reason"),
    [
        (RGB[:150, :210], {"factor": 1, "PyramidUID": "1.2.9"}, "PyramidUID"),
        (RGB[::2, ::2], {"PyramidUID": "1.2.9"}, "PyramidUID"),
        (RGB[:150, :210], {"factor": 1}, "same pixel spacing"),
        (RGB[:128, :192], {"factor": 1}, "same pixel spacing"),
        (RGB[:75, :105], {"factor": 2}, "areas of different sizes"),
        (RGB[:150, :210], {"factor": 0.5}, "areas of different sizes"),
        (RGB[::2, ::2], make_origin(15), "origins"),
    ],
)
def test_second_scan_region_is_rejected(tmp_path, pixels, options, reason):
    syntax = uid.ExplicitVRLittleEndian
    write_dicom(tmp_path / "a.dcm", RGB, "1.2.3", syntax, PyramidUID="1.2.8", **make_origin(10))
    write_dicom(tmp_path / "b.dcm", pixels, "1.2.3", syntax, **options)
    for path in (tmp_path, tmp_path / "a.dcm", tmp_path / "b.dcm"):
        with pytest.raises(InputError, match=rf"a\.dcm and b\.dcm are several scans.*{reason}"):
            open_slide(path)


def test_rounded_origin_and_spacing_are_accepted(tmp_path):
    syntax = uid.ExplicitVRLittleEndian
    write_dicom(tmp_path / "a.dcm", RGB, "1.2.3", syntax, PyramidUID="1.2.8", **make_origin(10))
    write_dicom(tmp_path / "b.dcm", RGB[::2, ::2], "1.2.3", syntax, factor=2.03, **make_origin(10.001))
    write_dicom(tmp_path / "c.dcm", RGB[:50, :50], "1.2.3", syntax, image_type="LABEL", PyramidUID="1.2.9")
    with open_slide(tmp_path) as slide:
        assert slide.levels == (Level(420, 300, 1), Level(210, 150, 2))


def test_unsupported_transfer_syntax_error_names_syntax(tmp_path):
    write_dicom(tmp_path / "a.dcm", RGB, "1.2.3", uid.DeflatedExplicitVRLittleEndian)
    with pytest.raises(InputError, match=r"as Deflated Explicit.*Explicit or Implicit VR Little Endian"):
        open_slide(tmp_path / "a.dcm")


def test_files_of_input_series_are_never_overwritten(tmp_path):
    write_dicom(tmp_path / "a.dcm", TISSUE, "1.2.3", uid.ExplicitVRLittleEndian)
    for name, image_type in (("level.tif", "VOLUME"), ("label.png", "LABEL")):
        write_dicom(
            tmp_path / name, TISSUE[::2, ::2], "1.2.3", uid.ExplicitVRLittleEndian, image_type=image_type
        )
    with pytest.raises(OutputError, match="is the input"):
        normalize_slide(tmp_path / "a.dcm", tmp_path / "level.tif", overwrite=True)
    with pytest.raises(OutputError, match="is the input"):
        segment_slide(tmp_path / "a.dcm", tmp_path / "label.png", overwrite=True)
    with pytest.raises(OutputError, match="is the input"):
        find_tissue(tmp_path / "a.dcm").save(tmp_path / "label.png", overwrite=True)
