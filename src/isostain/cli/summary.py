"""Print the summary of a cohort run."""

from typing import TYPE_CHECKING

import typer

from isostain.cli.console import print_errors, print_message

if TYPE_CHECKING:
    from isostain.cohort import Run


def sum_column(run: Run, column: str) -> float:
    """Sum a numeric manifest column over the inputs of `run`. A sum of integers is an integer."""
    values = ((row.details or {}).get(column, 0) for row in run.rows)
    return sum(value for value in values if not isinstance(value, str))


def print_exclusions(run: Run, column_pattern: str, unit: str) -> None:
    """Print the total excluded for each artifact, whose name replaces the braces of `column_pattern`."""
    from isostain.tissue.exclusions import ARTIFACTS, format_amount

    for artifact in ARTIFACTS:
        if total := sum_column(run, column_pattern.format(artifact.name)):
            print_message(
                f"Excluded for {artifact.description}: {format_amount(total)} {unit} (see {artifact.flag})"
            )


def print_run_summary(
    run: Run, done_text: str, fallback_text: str = "left unchanged", *, fallback_fails: bool = False
) -> None:
    """List the inputs that fell back or failed, and count the inputs of each status.

    Exit with status 1 if an input failed or, with `fallback_fails`, has tissue that was not normalized.
    """
    fallback_label = "error" if fallback_fails else "warning"
    for status, label, verb in (
        ("fallback", fallback_label, f"was {fallback_text}"),
        ("failed", "error", "failed"),
    ):
        print_errors([(f"{row.name} {verb}: {row.reason}", label) for row in run.having(status)], run.table)
    text_by_status = {"done": done_text, "blank": "blank", "fallback": fallback_text, "failed": "failed"}
    count_by_text = {text: len(run.having(status)) for status, text in text_by_status.items()}
    counts = ", ".join(f"{count:,} {text}" for text, count in count_by_text.items() if count)
    skipped_text = f" ({run.skipped:,} finished earlier)" if run.skipped else ""
    print_message((counts or "There are no inputs in this shard") + skipped_text)
    if run.pending_in_other_shards:
        print_message(f"{run.pending_in_other_shards:,} inputs of other shards are not finished yet")
    if run.kept_earlier:
        print_message(f"The earlier results in {run.folder} are kept as they were")
    elif run.table:
        print_message(f"Manifest: {run.table}")
    else:
        for name in run.rows[0].outputs:
            print_message(str(run.folder / name))
    if fallback_fails and any(row.has_unnormalized_tissue for row in run.rows):
        print_message(
            "To override the detected stain, pass --assume-stain; to accept raw colors, --keep-unnormalized"
        )
        raise typer.Exit(1)
    if run.having("failed"):
        raise typer.Exit(1)
