"""Run the batches of a job on local cores or on Dask."""
