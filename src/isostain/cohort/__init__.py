"""Run a resumable job on many files, locally or on Dask, and record the results in a manifest."""

from isostain.cohort.job import Job, Outcome, Task
from isostain.cohort.jobs.normalize import normalize_files
from isostain.cohort.manifest import Manifest, read_manifest
from isostain.cohort.runner import Run, run_job
from isostain.io.files.manifest_rows import Row

__all__ = ["Job", "Manifest", "Outcome", "Row", "Run", "Task", "normalize_files", "read_manifest", "run_job"]
