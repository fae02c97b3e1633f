import pytest

from isostain.errors import strip_directories


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("cannot read {}/a.tif: it is damaged", "cannot read a.tif: it is damaged"),
        ("no such file: '{}/Jane Doe/scan 2/a.tif'", "no such file: 'a.tif'"),
        ("{}/gone/a.tif has 0.5 µm/px and/or no level", "a.tif has 0.5 µm/px and/or no level"),
        ("{0}/gone/a.tif and {0}/Doe, J./b.tif differ", "a.tif and b.tif differ"),
        ("{}/series has 0.5 µm/px", "series has 0.5 µm/px"),
        ("/unmounted/Jane Doe/a.svs is missing", "a.svs is missing"),
    ],
)
def test_existing_and_missing_directories_are_stripped(template, expected, tmp_path):
    assert strip_directories(template.format(tmp_path)) == expected
