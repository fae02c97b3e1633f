"""The output files of an evaluation."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from isostain._shared.type_aliases import PathLike
from isostain.evaluation.cases import iter_case_files
from isostain.evaluation.segmenters import NucleiEvaluation
from isostain.evaluation.summary import Evaluation
from isostain.io import atomic_output, check_outputs
from isostain.io.files.protection import check_directory, protect_inputs
from isostain.report.contents import build_color_page, build_nuclei_page


class ResultFiles(NamedTuple):
    """The files of an evaluation. `plan` names them, and `write` fills them.

    Attributes
    ----------
    summary, images, probes : Path
        CSV tables. The last is written only if there were labels.
    plot, report : Path
        An SVG plot, and the HTML page.

    Examples
    --------
    >>> ResultFiles.plan("evaluation").report.name
    'report.html'
    """

    summary: Path
    images: Path
    plot: Path
    report: Path
    probes: Path

    @classmethod
    def plan(cls, folder: PathLike, *, overwrite: bool = False, keep: Iterable[Path] = ()) -> Self:
        """Return the output paths in `folder`. Raises if one is in `keep`, or exists and `overwrite` is false."""
        check_directory(Path(folder))
        names = "summary.csv", "images.csv", "plot.svg", "report.html", "probes.csv"
        files = cls(*(Path(folder, name) for name in names))
        check_outputs(files, overwrite=overwrite, inputs=keep)
        return files

    def write(self, evaluation: Evaluation | NucleiEvaluation) -> None:
        """Write the files. Raises `OutputError`, before writing any, if one is an input of the evaluation."""
        cases = evaluation.scores.cases if isinstance(evaluation, Evaluation) else evaluation.cases
        protect_inputs(self, iter_case_files(cases))
        evaluation.write_summary(self.summary)
        evaluation.write_images(self.images)
        page = (
            build_color_page(evaluation)
            if isinstance(evaluation, Evaluation)
            else build_nuclei_page(evaluation)
        )
        with atomic_output(self.plot) as partial:
            partial.write_bytes(page.plot.svg)
        page.write(self.report)
        if isinstance(evaluation, Evaluation) and evaluation.probes:
            evaluation.probes.write(self.probes)
        else:  # a stale file would be mistaken for this run's result
            self.probes.unlink(missing_ok=True)
