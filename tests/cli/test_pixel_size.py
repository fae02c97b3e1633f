import pytest
import tifffile
from typer.testing import CliRunner

from isostain import Normalizer, segment_nuclei
from isostain.cli import app
from isostain.cohort import normalize_files
from isostain.errors import InputError
from isostain.io import open_slide, write_image
from isostain.phantom import LABORATORIES, phantom


@pytest.mark.parametrize(
    ("command", "output_name"),
    [
        ("normalize tiles -o {}", "0.tif"),
        ("normalize tiles -o {} --group-by folder", "0.tif"),
        ("fit tiles -o {}/lab.json", "lab.json"),
        ("separate tiles -o {}", "0.stains.tif"),
        ("evaluate tiles -o {}", "images.csv"),
        ("nuclei tiles -o {}", "0.csv"),
    ],
)
def test_tiff_metadata_mpp_is_equivalent_to_option(command, output_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(2):
        image = phantom((160, 160), seed=seed, staining=LABORATORIES["red"]).image
        write_image(f"tiles/{seed}.tif", image, mpp=0.5)

    def run_and_read_output(name, *options):
        assert CliRunner().invoke(app, [*command.format(name).split(), *options]).exit_code == 0
        return (tmp_path / name / output_name).read_bytes()

    assert (
        run_and_read_output("metadata")
        == run_and_read_output("option", "--mpp", "0.5")
        != run_and_read_output("forced", "--mpp", "0.25", "--force-mpp")
    )
    rejected = CliRunner().invoke(app, [*command.format("rejected").split(), "--mpp", "0.25"])
    assert rejected.exit_code == 1
    assert "0.tif states 0.5 µm per pixel, but --mpp is 0.25" in f"{rejected.output} {rejected.exception}"


def test_only_slide_contradicting_mpp_fails_without_force_mpp(tmp_path):
    image = phantom((256, 256)).image
    write_image(tmp_path / "in/tile.png", image)
    for name, mpp in (("near", 0.2527), ("far", 0.499)):
        description = f"Aperio Image Library\n256x256|MPP = {mpp}"
        tifffile.imwrite(
            tmp_path / f"in/{name}.svs", image, tile=(128, 128), description=description, metadata=None
        )
    run = normalize_files(tmp_path / "in", tmp_path / "out", mpp=0.25)
    assert {row.name: row.status for row in run.rows} == {
        "far.svs": "failed",
        "near.svs": "done",
        "tile.png": "done",
    }
    assert normalize_files(tmp_path / "in", tmp_path / "out", mpp=0.25, force_mpp=True).skipped == 2
    with open_slide(tmp_path / "out/far.ome.tif") as slide:
        assert slide.mpp == pytest.approx(0.25)


def test_mpp_accepts_string_or_file_metadata(tmp_path):
    image = phantom((160, 160)).image
    write_image(tmp_path / "tile.tif", image, mpp="0.499")
    assert (Normalizer().transform(image, mpp="0.499") == Normalizer().transform(image, mpp=0.499)).all()
    assert segment_nuclei(tmp_path / "tile.tif").mpp == pytest.approx(0.499)
    assert segment_nuclei(image, mpp="0.499").mpp == 0.499
    assert normalize_files(tmp_path / "tile.tif", tmp_path / "out", mpp="0.499").having("done")
    with pytest.raises(InputError, match="mpp must be one number"):
        Normalizer().transform(image, mpp="40x")
