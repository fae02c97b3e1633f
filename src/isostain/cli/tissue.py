"""isostain tissue"""

from typing import Annotated

from typer import Option

from isostain.cli import options
from isostain.cli.console import print_message, show_progress
from isostain.cli.summary import print_run_summary


def detect_tissue(
    inputs: options.Inputs,
    output: options.Output,
    mpp: options.Mpp = None,
    force_mpp: options.ForceMpp = False,
    assume_stain: options.AssumeStain = None,
    report: Annotated[
        bool,
        Option("--report", help="Also write an HTML page and a CSV of each slide's quality, worst first."),
    ] = False,
    bit_depth: options.BitDepth = None,
    overwrite: options.Overwrite = False,
    workers: options.Workers = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Outline tissue, pen, folds and blur, measure their areas, and classify the stain. Run it again to resume.

    For one input, OUT may be one file: .geojson, or .png (an image of the mask).
    """
    from isostain.cohort.jobs.tissue import TissueJob, plan_report, write_report
    from isostain.cohort.manifest import read_manifest
    from isostain.cohort.runner import run_job

    report_path = plan_report(output, overwrite) if report else None
    with show_progress("Finding tissue") as progress:
        run = run_job(
            TissueJob(mpp=mpp, force_mpp=force_mpp, assume_stain=assume_stain),
            inputs,
            output,
            overwrite=overwrite,
            workers=workers,
            shard=shard,
            scheduler=scheduler,
            progress=progress,
        )
    _print_areas([row.details for row in run.rows if row.details and "tissue_mm2" in row.details])
    if report_path and not run.kept_earlier:
        rows = read_manifest(output, TissueJob.name).rows.values()  # of all shards and earlier runs
        if shard and any(row.status in ("pending", "running") for row in rows):
            print_message("The last shard to finish will write the report")
        else:
            write_report(report_path, rows)
            print_message(f"Report: {report_path} and {report_path.with_suffix('.csv').name}")
    print_run_summary(run, "outlined")


def _print_areas(measurements: list[dict[str, float | str]]) -> None:
    """Print the total areas of the inputs whose pixel size is known."""
    if not measurements:
        return
    tissue, pen, folds, blur = (
        f"{sum(float(details.get(f'{name}_mm2', 0)) for details in measurements):,.3f} mm²"
        for name in ("tissue", "pen", "fold", "blur")
    )
    print_message(f"{tissue} of tissue, in the {len(measurements):,} with a known pixel size")
    unchecked_count = sum(details.get("focus") == "not checked" for details in measurements)
    if not any("blur_mm2" in details for details in measurements):
        blur = "not checked"
    elif unchecked_count:
        blur += f" ({unchecked_count:,} not checked)"
    print_message(f"Pen: {pen}; folds: {folds}; blur: {blur}")
