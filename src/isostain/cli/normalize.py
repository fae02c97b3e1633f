"""isostain normalize"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from isostain.cli import options
from isostain.cli.console import print_error, print_errors, print_message, show_progress
from isostain.cli.summary import print_run_summary
from isostain.errors import InputError

if TYPE_CHECKING:
    from isostain.cohort import Run


def normalize_inputs(
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="INPUT...", help="Images, slides, patch stores (.h5, .tar), or directories of them."
        ),
    ],
    output: options.Output,
    templates: options.Templates = None,
    reference: options.Reference = None,
    method: options.MethodName = None,
    model: options.ModelFile = None,
    method_options: options.MethodOptions = None,
    assume_stain: options.AssumeStain = None,
    group_by: options.GroupBy = None,
    mpp: options.Mpp = None,
    force_mpp: options.ForceMpp = False,
    regions: options.Regions = None,
    file_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="NAME",
            help="For images png, jpg, tif or webp; for slides svs.",
            show_default="an image's own; OME-TIFF",
        ),
    ] = None,
    compression: Annotated[
        str, Option(metavar="NAME", help="For slides: jpeg, jpeg-small or lossless.")
    ] = "jpeg",
    save_maps: Annotated[
        bool, Option("--save-maps", help="Write each slide's StainMap and .cube look-up table beside it.")
    ] = False,
    keep_unnormalized: options.KeepUnnormalized = False,
    report: Annotated[
        bool, Option("--report", help="Also write an HTML report of the results, with flagged ones first.")
    ] = False,
    bit_depth: options.BitDepth = None,
    overwrite: options.Overwrite = False,
    workers: options.Workers = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Normalize the stain of images and slides to one reference. Run it again to resume."""
    from isostain.cohort.jobs.normalize import NormalizeJob
    from isostain.cohort.runner import run_job
    from isostain.maps.stain_map import MAP_SUFFIX

    if report and shard:
        raise InputError("--report covers all inputs: run it without --shard, after all shards have finished")
    normalizer = options.build_normalizer(
        method=method,
        templates=templates,
        reference=reference,
        model=model,
        options=method_options,
        assume_stain=assume_stain,
        workers=workers,
    )
    job = NormalizeJob(
        normalizer=normalizer,
        mpp=mpp,
        force_mpp=force_mpp,
        regions=regions,
        file_format=file_format,
        compression=compression,
        save_maps=save_maps,
        keep_unnormalized=keep_unnormalized,
        group_by=group_by,
    )
    with show_progress("Normalizing") as progress:
        run = run_job(
            job,
            inputs,
            output,
            group_by=group_by,
            overwrite=overwrite,
            workers=workers,
            shard=shard,
            scheduler=scheduler,
            progress=progress,
        )
    if report and not run.kept_earlier:
        from isostain.cohort.jobs.report import write_report

        with show_progress("Reporting") as progress:
            report_path = write_report(
                run, normalizer, overwrite=overwrite, workers=workers, progress=progress
            )
        print_message(f"Report: {report_path}")
    has_maps = any(path.endswith(MAP_SUFFIX) for row in run.rows for path in row.outputs)
    if save_maps and run.having("done") and not has_maps:
        print_error(
            "--save-maps wrote nothing: only a normalized slide has a map, and not an image or a patch store",
            "warning",
        )
    _print_unnormalized_patches(run, "warning" if keep_unnormalized else "error")
    fallback_text = "left unchanged" if keep_unnormalized else "left out"
    print_run_summary(run, "normalized", fallback_text, fallback_fails=not keep_unnormalized)


def _print_unnormalized_patches(run: Run, label: str) -> None:
    """List the stores with unnormalized patches, which the run summary counts as normalized."""
    from isostain.cohort.jobs.stores import UNCHANGED_SUFFIX

    errors = [
        (
            f"{row.name}: {run.folder / row.base}{UNCHANGED_SUFFIX} lists its unnormalized patches ({count:,})",
            label,
        )
        for row in run.having("done")
        if (count := (row.details or {}).get("unchanged_patches"))
    ]
    print_errors(errors, run.table)
