"""Commit staged results to the output directory and update the manifest. Runs only in the calling process."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from isostain.cohort import outputs
from isostain.cohort.manifest import Manifest
from isostain.cohort.plan import Plan, check_settings_change, inherit_result, list_results
from isostain.cohort.worker import Attempt, make_failed_attempt
from isostain.errors import OutputError
from isostain.io.files.atomic import translate_write_errors
from isostain.io.files.manifest_rows import FINISHED_STATUSES, Row


def commit_single_output(
    directory: Path, attempt: Attempt, protected_paths: list[str], overwrite: bool
) -> Row:
    """Commit the result of a single-file output, which has no manifest."""
    row, prefix = attempt.row, os.path.join(directory, "")  # noqa: PTH118
    try:
        with translate_write_errors(prefix + row.base):
            outputs.check_replaceable(
                prefix,
                *outputs.find_conflicts(prefix, row, include_reserved=False),
                protected_paths,
                overwrite,
            )
            outputs.install_outputs(prefix, row, attempt.staged)
    except OutputError as error:
        return make_failed_attempt(row, error).row
    return row


class Journal:
    """One run's changes to an output directory. Other runs may share it, so each step reloads the manifest."""

    def __init__(
        self,
        manifest: Manifest,
        settings: dict[str, Any],
        plan: Plan,
        protected_paths: list[str],
        overwrite: bool,
    ) -> None:
        """Record `plan`. The manifest lock under which it was made must still be held."""
        self.rows = {row.name: row for row in plan.rows}
        self._has_work = any(row.status == "pending" for row in plan.rows)
        self._manifest, self._settings, self._plan = manifest, settings, plan
        self._protected_paths, self._overwrite = protected_paths, overwrite
        self._directory = os.path.join(manifest.directory, "")  # noqa: PTH118
        self._replaceable_settings = manifest.settings if overwrite and not self.owns_directory else None
        if self.owns_directory:
            self._remove_stale_directory_rows()
            if plan.entries:
                manifest.table_path.unlink(missing_ok=True)  # a killed run must not leave an outdated table
            manifest.record_rows(plan.entries)
        elif not list_results(manifest):
            self._replace_settings()

    @property
    def owns_directory(self) -> bool:
        """Whether the manifest has this run's settings. Results of other settings remain until one input succeeds."""
        return self._manifest.settings == self._settings

    def commit_attempts(self, attempts: Sequence[Attempt]) -> None:
        with self._manifest.lock_and_reload(salvage=self._overwrite):
            if not self.owns_directory:
                if all(not attempt.row.has_result for attempt in attempts):
                    self.rows.update((attempt.row.name, attempt.row) for attempt in attempts)
                    return
                may_overwrite = self._manifest.settings == self._replaceable_settings
                names = (row.name for row in self._plan.entries)
                check_settings_change(self._settings, names, self._manifest, may_overwrite)
                self._replace_settings()
            accepted = list(filter(None, map(self._validate_attempt, attempts)))
            # If the run is killed during the moves, the "running" rows tell the next run who wrote the files.
            self._manifest.record_rows([replace(row, status="running") for row, staged in accepted if staged])
            self._manifest.record_rows(
                [self._record_outcome(self._commit_outputs(attempt)) for attempt in accepted]
            )

    def close(self, is_last_run: bool) -> None:
        """Write the CSV table. The last active run in the directory also compacts the manifest."""
        with self._manifest.lock_and_reload(salvage=self._overwrite):
            if self.owns_directory:
                if is_last_run and self._manifest.has_superseded_lines:
                    self._manifest.rewrite_file()
                if self._has_work or not self._manifest.table_path.exists():
                    self._manifest.write_table()

    def _record_outcome(self, finished_row: Row) -> Row:
        """Copy the outcome into the planned row. Keeping the worker's copy too would double the memory use."""
        row = self.rows[finished_row.name]
        row.status, row.reason, row.details = finished_row.status, finished_row.reason, finished_row.details
        row.files, row.earlier = finished_row.files, finished_row.earlier
        row.patterns, row.earlier_patterns = finished_row.patterns, finished_row.earlier_patterns
        row.fingerprint, row.keep_unnormalized = finished_row.fingerprint, finished_row.keep_unnormalized
        return row

    def _remove_stale_directory_rows(self) -> None:
        """Remove the failed rows of directories that were unreadable before, and whose files are now inputs."""
        rows = self._manifest.rows
        failed_names = [
            row.name for row in rows.values() if row.status == "failed" and row.name not in self.rows
        ]
        parents = {
            str(path) for name in (self.rows if failed_names else ()) for path in PurePosixPath(name).parents
        }
        if stale_names := parents.intersection(failed_names):
            for name in stale_names:
                del rows[name]
            self._manifest.table_path.unlink(missing_ok=True)
            self._manifest.rewrite_file()

    def _replace_settings(self) -> None:
        """Switch the manifest to this run's settings, and mark all existing results as outdated."""
        manifest, self._replaceable_settings = self._manifest, None
        entries = {row.name: self.rows.get(row.name, row) for row in self._plan.entries}
        # Keep the stored order, which determines the shards.
        rows = {name: entries[name] for name in manifest.rows if name in entries} | entries
        for name, row in rows.items():
            if stored_row := manifest.rows.get(name):
                rows[name] = replace(row)
                inherit_result(self._directory, stored_row, rows[name], overwrite=True)
        manifest.table_path.unlink(missing_ok=True)
        for name, paths in list_results(manifest).items():
            outputs.mark_outdated(self._directory, paths, manifest.rows[name].owned_patterns)
        manifest.settings, manifest.rows = self._settings, rows
        manifest.rewrite_file()

    def _validate_attempt(self, attempt: Attempt) -> Attempt | None:
        """Return the attempt to record, or None if another run's row of the same name takes precedence."""
        row, directory = attempt.row, self._directory
        stored_row = self._manifest.rows.get(row.name)
        is_same_input = stored_row is not None and outputs.is_same_input(stored_row, row)
        if stored_row and is_same_input and outputs.is_finished(directory, stored_row, self.rows[row.name]):
            self.rows[row.name] = replace(stored_row, input=row.input)
        elif (
            stored_row
            and not is_same_input
            and not self._overwrite
            and stored_row.status in FINISHED_STATUSES
        ):
            conflict = OutputError(
                f"another run has used the name {row.name} for a different input; rename one input"
            )
            self.rows[row.name] = make_failed_attempt(row, conflict).row
        else:
            inherit_result(directory, stored_row, row, self._overwrite)
            try:
                if row.has_result:
                    self._check_new_conflicts(row)
                return Attempt(row, attempt.staged)
            except OutputError as error:
                attempt.discard_files()
                return make_failed_attempt(row, error)
        attempt.discard_files()
        return None

    def _check_new_conflicts(self, row: Row) -> None:
        """Check for conflicts that planning could not detect: unreserved names, and files created since."""
        _, foreign_paths = outputs.find_conflicts(self._directory, row, include_reserved=False)
        if new_conflicts := [path for path in foreign_paths if path not in self._plan.foreign_paths]:
            outputs.check_replaceable(
                self._directory, [], new_conflicts, self._protected_paths, self._overwrite
            )
            for other_row in self._manifest.rows.values():
                shared_paths = set(other_row.outputs).intersection(new_conflicts)
                if shared_paths and other_row.name != row.name:
                    raise OutputError(
                        f"{self._directory}{min(shared_paths)} is a result of {other_row.name}; rename one input"
                    )

    def _commit_outputs(self, attempt: Attempt) -> Row:
        row, directory = attempt.row, self._directory
        if row.has_result:
            try:
                with translate_write_errors(directory + row.base):
                    outputs.install_outputs(directory, row, attempt.staged)
                return replace(row, earlier=(), earlier_patterns=())
            except OutputError as error:  # some of its files may have been moved
                attempt.discard_files()
                row = replace(row, earlier=outputs.list_recorded_outputs(directory, row))
                row = make_failed_attempt(row, error).row
        owned_paths = (
            [file[0] for file in row.earlier] if self._overwrite else outputs.find_unmodified(directory, row)
        )
        try:
            outputs.mark_outdated(directory, owned_paths, row.owned_patterns)
        except OSError as error:
            return replace(row, reason=f"{row.reason}; and its outdated result cannot be renamed: {error}")
        return row
