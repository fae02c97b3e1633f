"""Outlines and geometry of labeled instances. The top-left corner of the image is (0, 0), as in QuPath."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain.nuclei.morphology import Labels

Numbers = NDArray[np.float64]


class Outlines(NamedTuple):
    """Closed, simple polygons through the midpoints of the pixel edges around each instance."""

    points: Numbers  #: (m, 2) as x, y
    starts: NDArray[np.int64]  #: the ring of label i + 1 is `points[starts[i] : starts[i + 1]]`

    def compute_perimeters(self) -> Numbers:
        cumulative_length = np.concatenate([[0], np.hypot(*np.diff(self.points, axis=0).T).cumsum()])
        return cumulative_length[self.starts[1:] - 1] - cumulative_length[self.starts[:-1]]

    def compute_solidities(self) -> Numbers:
        """Return the area of each polygon divided by that of its convex hull."""
        return _compute_solidities(self.points, self.starts)


def trace_outlines(labels: Labels) -> Outlines:
    """Trace the exterior rings of instances, which must be connected and labeled sequentially from 1."""
    return Outlines(*_trace_rings(np.pad(labels, 1), int(labels.max())))


def compute_label_moments(labels: Labels, count: int) -> Numbers:
    """Return the area, centroid (x, y) and covariances xx, yy, xy of each instance in pixels, as (6, `count`)."""
    sums = np.zeros((count + 1, 6))
    _accumulate_raw_moments(labels, sums)
    area = sums[1:, 0]
    x, y, xx, yy, xy = sums[1:, 1:].T / area
    pixel_variance = 1 / 12  # the variance within one pixel
    return np.array(
        [area, x + 0.5, y + 0.5, xx - x * x + pixel_variance, yy - y * y + pixel_variance, xy - x * y]
    )


@kernel
def _accumulate_raw_moments(labels: Labels, sums: Numbers) -> None:
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label:
                for column, value in enumerate((1, x, y, x * x, y * y, x * y)):
                    sums[label, column] += value


@kernel
def _trace_rings(padded: Labels, count: int) -> tuple[Numbers, NDArray[np.int64]]:
    width, flat = padded.shape[1], padded.reshape(-1)
    first_pixels, edge_count = np.zeros(count + 1, np.int64), 0
    for i in range(len(flat) - width - 1, width - 1, -1):
        label = flat[i]
        if label:
            first_pixels[label] = i
            for j in (i - width, i - 1, i + 1, i + width):
                edge_count += flat[j] != label
    points, starts = np.empty((edge_count + count, 2)), np.zeros(count + 1, np.int64)
    point_count = 0
    for label in range(1, count + 1):
        # Trace clockwise from the top edge of the first pixel; (dy, −dx) points out of the instance.
        y, x = divmod(first_pixels[label], width)
        dx, dy, last_turn = 1, 0, -1
        while True:
            is_ahead_inside = padded[y + dy, x + dx] == label
            is_diagonal_inside = padded[y + dy - dx, x + dx + dy] == label
            turn = -1 if not is_ahead_inside else 1 if is_diagonal_inside else 0
            # Points within a straight run or a staircase are collinear, and are omitted.
            if turn + last_turn != 0 or point_count == starts[label - 1]:
                points[point_count, 0], points[point_count, 1] = x - 0.5 + dy / 2, y - 0.5 - dx / 2
                point_count += 1
            if turn < 0:
                dx, dy = -dy, dx
            elif turn > 0:
                x, y, dx, dy = x + dx + dy, y + dy - dx, dy, -dx
            else:
                x, y = x + dx, y + dy
            last_turn = turn
            if dx == 1 and y * width + x == first_pixels[label]:
                break
        points[point_count, 0] = points[starts[label - 1], 0]  # close the ring
        points[point_count, 1] = points[starts[label - 1], 1]
        point_count += 1
        starts[label] = point_count
    return points[:point_count], starts


@kernel
def _compute_solidities(points: Numbers, starts: NDArray[np.int64]) -> Numbers:
    result = np.empty(len(starts) - 1)
    for i in range(len(result)):
        x, y = points[starts[i] : starts[i + 1], 0], points[starts[i] : starts[i + 1], 1]
        area = hull_area = 0.0
        for j in range(len(x) - 1):
            area += x[j] * y[j + 1] - x[j + 1] * y[j]
        vertex = 0  # gift wrapping, from the first of the topmost points
        while True:
            candidate = 0 if vertex else 1
            for j in range(len(x) - 1):
                ax, ay = x[candidate] - x[vertex], y[candidate] - y[vertex]
                bx, by = x[j] - x[vertex], y[j] - y[vertex]
                cross = ax * by - ay * bx
                if cross < 0 or (cross == 0 and bx * bx + by * by > ax * ax + ay * ay):
                    candidate = j
            hull_area += x[vertex] * y[candidate] - x[candidate] * y[vertex]
            vertex = candidate
            if vertex == 0:
                break
        result[i] = area / hull_area
    return result
