import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

# A script, since spawned workers must be able to import the data set.
SCRIPT = """
import sys
import numpy as np, psutil, torch
import scipy.linalg  # Numba loads it on first use, and its BLAS then starts threads that stay idle
from isostain.torch import NormalizeStain, RandomStaining, StainJitter

class Tiles(torch.utils.data.Dataset):
    def __init__(self, stack):
        self.image = torch.from_numpy(np.tile(stack[0], (4, 4, 1))).permute(2, 0, 1)
        staining = torch.nn.Sequential(RandomStaining(stack), StainJitter())
        self.transforms = [NormalizeStain(), StainJitter(seed=0), staining]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        threads = psutil.Process().num_threads()
        images = [transform(self.image) for transform in self.transforms]
        return torch.stack(images), psutil.Process().num_threads() - threads

if __name__ == "__main__":
    tiles = Tiles(np.load("stack.npy"))
    parent = tiles[0][0]
    loader = torch.utils.data.DataLoader(
        tiles, batch_size=None, num_workers=2, multiprocessing_context=sys.argv[1], timeout=200
    )
    epochs = []
    for seed in map(int, sys.argv[2:]):
        torch.manual_seed(seed)
        epochs.append(list(loader))
    images = np.array([[images.numpy() for images, _ in epoch] for epoch in epochs])
    np.savez("out.npz", parent=parent.numpy(), images=images, threads=[count for _, count in epochs[0]])
"""


@pytest.mark.parametrize(("start_method", "seeds"), [("fork", "010"), ("spawn", "0"), ("forkserver", "0")])
def test_loader_workers_match_parent_and_use_distinct_random_streams(start_method, seeds, stack, tmp_path):
    if start_method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this operating system has no {start_method} start method")
    np.save(tmp_path / "stack.npy", stack)
    (tmp_path / "train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py", start_method, *seeds], cwd=tmp_path, check=True, timeout=300)
    out = np.load(tmp_path / "out.npz")
    images = out["images"]  # epoch, item, transform
    assert (images[:, :, 0] == out["parent"][0]).all()
    augmented = images[:2, :, 1:].reshape(-1, *images.shape[3:])
    assert len({image.tobytes() for image in augmented}) == len(augmented)
    np.testing.assert_array_equal(images[0], images[-1])
    assert out["threads"][:2].tolist() == [0, 0]  # later on, the loader starts threads of its own
