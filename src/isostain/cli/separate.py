"""isostain separate"""

from typing import Annotated

from typer import Option

from isostain.cli import options
from isostain.cli.console import show_progress
from isostain.cli.summary import print_run_summary


def separate_stains(
    inputs: options.Inputs,
    output: options.Output,
    stains: Annotated[
        str,
        Option(
            help="macenko or vahadane, to estimate H&E in each input; H&E, H-DAB or H&E-DAB; R G B for each of "
            "2 or 3 stains; or QuPath's setColorDeconvolutionStains line."
        ),
    ] = "macenko",
    white: Annotated[
        float | None, Option(help="The white point, from 64 to 255.", show_default="estimated in each input")
    ] = None,
    pictures: Annotated[
        bool, Option("--pictures", help="Also write an RGB image of each stain. Slides give only these.")
    ] = False,
    assume_stain: options.AssumeStain = None,
    group_by: options.GroupBy = None,
    mpp: options.Mpp = None,
    force_mpp: options.ForceMpp = False,
    bit_depth: options.BitDepth = None,
    overwrite: options.Overwrite = False,
    workers: options.Workers = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Write the concentration of each stain at each pixel. Run it again to resume."""
    from isostain.cohort import run_job
    from isostain.cohort.jobs.separate import SeparateJob

    job = SeparateJob(
        stains=stains, white=white, mpp=mpp, pictures=pictures, force_mpp=force_mpp, assume_stain=assume_stain
    )
    with show_progress("Separating") as progress:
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
    print_run_summary(run, "separated")
