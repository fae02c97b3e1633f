"""isostain demo"""

from pathlib import Path
from typing import Annotated

from typer import Option

from isostain.cli import options
from isostain.cli.console import print_message


def run_demo(
    output: Annotated[Path, Option("--output", "-o", help="The image to write.")] = Path("isostain-demo.png"),
    overwrite: options.Overwrite = False,
) -> None:
    """Normalize synthetic tiles from five simulated laboratories, and draw them before and after."""
    from isostain.report.demo import write_demo

    print_message(
        "Normalizing five differently stained phantoms. The first run also compiles, and takes a little longer."
    )
    write_demo(output, overwrite=overwrite)
    print_message(
        f"Wrote {output}: before on top, after below.\n\nFor your own images, slides or directories, run:\n"
    )
    print_message("  isostain normalize INPUT... -o normalized")
