import numpy as np
import pytest

from isostain import IsostainError
from isostain.io import write_image
from isostain.phantom import Staining, phantom
from isostain.report import choose_templates


def test_typical_and_robust_rules_reject_atypical_images(tmp_path):
    strengths = {"a": 0.85, "b": 0.92, "middle": 1.0, "c": 1.08, "d": 1.15, "faded": 0.45, "dark": 2.2}
    for name, strength in strengths.items():
        staining = Staining(hematoxylin_strength=strength, eosin_strength=strength)
        write_image(tmp_path / f"{name}.png", phantom((192, 192), staining=staining).image)
    write_image(tmp_path / "sparse.png", phantom((192, 192), glass=0.7).image)
    write_image(tmp_path / "blank.png", np.full((99, 99, 3), 243, np.uint8))
    paths = sorted(tmp_path.iterdir())
    typical = choose_templates(paths)
    assert typical.paths == [tmp_path / "middle.png"]
    assert [path.stem for path, _ in typical.unusable] == ["blank"]
    assert {path.stem for path in choose_templates(paths, "robust").paths} - {"sparse"} == {*"abcd", "middle"}
    with pytest.raises(IsostainError, match="too little tissue"):
        choose_templates([tmp_path / "blank.png"])
