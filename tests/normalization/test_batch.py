import h5py
import numpy as np
import pytest
import torch
import zarr

from isostain import Normalizer
from isostain.phantom import LABORATORIES, phantom

BATCH = np.stack([phantom((96, 128), seed=seed, staining=LABORATORIES["blue"]).image for seed in range(3)])


def compute_lut(source, **options):
    mapping = Normalizer("macenko").mapping(source, **options)
    assert mapping.status.measured
    return mapping.table


def test_hdf5_and_zarr_batches_match_list_input(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        np.testing.assert_array_equal(
            compute_lut(file.create_dataset("imgs", data=BATCH)), compute_lut(list(BATCH))
        )
    zarr_array = zarr.create_array(tmp_path / "a.zarr", data=BATCH[None])
    np.testing.assert_array_equal(compute_lut(zarr_array), compute_lut(list(BATCH)))


@pytest.mark.parametrize("axis", [1, -3])
def test_tensor_batch_matches_list_input(axis):
    batch = torch.from_numpy(BATCH).permute(0, 3, 1, 2)
    for tensor in (batch, (batch / 255).requires_grad_()):
        np.testing.assert_array_equal(compute_lut(tensor, channel_axis=axis), compute_lut(list(BATCH)))
    fitted = Normalizer("macenko").fit(batch, channel_axis=axis)
    assert fitted.to_stored_reference() == Normalizer("macenko").fit(list(BATCH)).to_stored_reference()


def test_large_batch_is_subsampled_before_reading():
    class CountingBatch:
        shape, reads = (50_000, *BATCH.shape[1:]), 0

        def __getitem__(self, index):
            self.reads += 1
            return BATCH[index[0] % 3]

    compute_lut(batch := CountingBatch())
    assert batch.reads <= 256


@pytest.mark.parametrize("method", ["dcgmm", "macenko"])
def test_batch_output_equals_per_image_output_for_any_worker_count(method):
    images = [*BATCH, np.full_like(BATCH[0], 244), BATCH[0][..., [1, 1, 1]], BATCH[1][..., ::-1]]
    order, normalizer = np.random.default_rng(0).integers(len(images), size=100), Normalizer(method)
    expected, statuses = zip(
        *(normalizer.transform(image, return_status=True) for image in images), strict=True
    )
    assert [status.kind for (status,) in statuses[2:5]] == ["measured", "blank", "fallback"]
    (serial, serial_statuses), (threaded, threaded_statuses) = (
        normalizer.transform(np.array(images)[order], workers=n, return_status=True) for n in (1, 3)
    )
    np.testing.assert_array_equal(serial, threaded)
    assert serial_statuses == threaded_statuses == [statuses[index][0] for index in order]
    np.testing.assert_array_equal(serial, np.array(expected)[order])
