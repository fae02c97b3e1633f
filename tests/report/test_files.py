from pathlib import Path

import numpy as np
import pytest

from isostain import Normalizer
from isostain.errors import OutputError
from isostain.evaluation import evaluate_normalizers, find_cases
from isostain.io import write_image
from isostain.phantom import phantom
from isostain.report import ResultFiles


def test_result_files_do_not_overwrite_input_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = phantom((128, 128))
    write_image("tiles/lab/a.png", sample.image)
    write_image("masks/a.png", sample.labels.astype(np.uint16))
    Path("images.csv").write_text("image,group\ntiles/lab/a.png,lab\n")
    evaluation = evaluate_normalizers(
        find_cases("images.csv", mpp=0.5, masks="masks"), [Normalizer("reinhard")]
    )
    with pytest.raises(OutputError, match="is the input"):
        ResultFiles.plan(".", overwrite=True).write(evaluation)
    with pytest.raises(OutputError, match="is the input"):
        evaluation.write_images(Path("images.csv"))
    assert not Path("summary.csv").exists()
