"""Measure a source, match it to a reference, and apply the result."""

import inspect
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mode
from textwrap import indent
from typing import Any, Literal, Self, cast, overload

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from isostain._shared.result import Result, capture_result
from isostain._shared.threads import count_workers, map_in_threads
from isostain._shared.type_aliases import PathLike
from isostain.color.pixels import ImageLike, Pixels, map_images
from isostain.errors import (
    FallbackWarning,
    InputError,
    NoTissueError,
    OtherStainError,
    UnmeasurableError,
)
from isostain.io import Slide
from isostain.io.codecs.pixel_size import validate_mpp
from isostain.io.files.identity import compute_source_id
from isostain.io.slides.opening import iter_input_files
from isostain.maps.stain_map import PixelMap, Status
from isostain.methods import get_method_class
from isostain.methods.base import OTHER_STAINS_HINT, Measurement
from isostain.methods.dcgmm.model import Model
from isostain.methods.options import describe_options
from isostain.normalization.batch import normalize_batch
from isostain.normalization.builtin_reference import get_builtin_reference
from isostain.normalization.reference import StoredMeasurement, StoredReference, configure_method
from isostain.tissue.classes import STAINS, Stain
from isostain.tissue.sampling import Sources, get_source_name, iter_sources, list_sources, sample_tissue
from isostain.tissue.sampling.batches import get_image_channel_axis


class Normalizer:
    """Normalize the staining of images to a reference: the built-in H&E reference, or the one from `fit`.

    Parameters
    ----------
    method : str
        One of dcgmm, dcgmm-spatial, gmm, macenko, vahadane, ruifrok, reinhard, histogram, khan and bejnordi.
    workers : int, optional
        The default number of threads. By default, the cores that this process may use. Results do not depend on it.
    **options
        Options of the method, as listed under Notes.

    Raises
    ------
    InputError
        If the method or an option is unknown, or a value is out of range.

    Examples
    --------
    >>> from isostain.phantom import LABORATORIES, phantom
    >>> faded = phantom((256, 256), staining=LABORATORIES["faded"]).image
    >>> out = Normalizer("macenko", percentile=98).transform(faded)
    >>> out.shape, bool(out.mean() < faded.mean())
    ((256, 256, 3), True)
    """

    def __init__(self, method: str = "dcgmm", *, workers: int | None = None, **options: Any) -> None:
        self.name = method
        self.method = configure_method(method, options)
        self.workers = workers
        self._reference: Measurement[Any] | None = None
        model = options.get("model")
        self._model_files = model.source_files if isinstance(model, Model) else _get_paths([model])
        self._reference_files: tuple[Path, ...] = ()
        self._template_files: tuple[Path, ...] = ()

    def __repr__(self) -> str:
        return f"Normalizer({self.name!r})"

    @property
    def source_files(self) -> tuple[Path, ...]:
        """Absolute paths of the loaded reference, the model, and the templates of the last `fit`.

        They are not stored in a reference, and do not affect its digest.
        """
        return (
            self._reference_files
            + self._model_files
            + tuple(dict.fromkeys(iter_input_files(self._template_files)))
        )

    @property
    def reference(self) -> Measurement[Any]:
        """The target staining that images are normalized to.

        Before a `fit`, it raises `InputError` if the options or the model have no built-in reference.
        """
        if self._reference is None:
            self._reference = get_builtin_reference(self.name, self.method)
        return self._reference

    @reference.setter
    def reference(self, measurement: Measurement[Any]) -> None:
        self._reference = measurement

    def fit(
        self,
        templates: Sources,
        *,
        mpp: float | None = None,
        force_mpp: bool = False,
        mask: ArrayLike | None = None,
        channel_axis: int = -1,
    ) -> Self:
        """Measure the reference from templates.

        Parameters
        ----------
        templates : array, PIL image, path, Slide, or a list of them
            A path may be an image, a slide or a directory. A batch may be an array, tensor, h5py or Zarr array.
            Several templates are measured separately and averaged. An unusable file in a directory is
            skipped with a warning.
        mpp : float, optional
            µm per pixel, from 0.05 to 32. By default, from the file's metadata. It matters most from 1 µm up.
        force_mpp : bool
            Use `mpp` even if it conflicts with the file's metadata, which is otherwise an error.
        mask : 2-D array, optional
            True where a source may be measured, at any resolution with the source's aspect ratio. For several
            sources, pass one shared mask or one mask per source.
        channel_axis : int
            The axis of an array that holds the color channels.

        Returns
        -------
        Normalizer
            This normalizer.

        Raises
        ------
        InputError
            If an explicitly listed file cannot be read, or an array is not an RGB image.
        UnmeasurableError
            If no template has enough tissue of a stain that the method supports.

        Examples
        --------
        >>> from isostain.phantom import phantom
        >>> Normalizer().fit([phantom((256, 256), seed=seed).image for seed in (1, 2)]).reference.stain
        'H&E'
        """
        sources, channel_axis = list(iter_sources(templates)), get_image_channel_axis(templates, channel_axis)
        if not sources:
            raise InputError("`templates` is empty: pass at least one image, slide or directory")
        masks, mpp = _broadcast_masks(mask, len(sources)), validate_mpp(mpp)
        workers_per_template = max(1, count_workers(self.workers) // len(sources))

        def measure_template(index: int) -> Measurement[Any] | UnmeasurableError | InputError:
            source, is_from_directory = sources[index]
            try:
                return self.measure(
                    source,
                    mpp=mpp,
                    force_mpp=force_mpp,
                    mask=masks[index],
                    channel_axis=channel_axis,
                    workers=workers_per_template,
                )
            except UnmeasurableError as error:
                return error
            except InputError as error:
                if not is_from_directory:
                    raise
                return error

        results = map_in_threads(measure_template, range(len(sources)), self.workers)
        names = [get_source_name(source, index) for index, (source, _) in enumerate(sources)]
        self.reference = Measurement.average(_select_usable_templates(results, names))
        self._template_files = _get_paths(source for source, _ in sources)
        return self

    def measure(
        self,
        source: Sources,
        *,
        mpp: float | None = None,
        force_mpp: bool = False,
        mask: ArrayLike | None = None,
        channel_axis: int = -1,
        stain: Stain | None = None,
        workers: int | None = None,
    ) -> Measurement[Any]:
        """Measure the staining of `source`; a list is pooled. Raises `UnmeasurableError` with the reason."""
        sources, channel_axis = list_sources(source), get_image_channel_axis(source, channel_axis)
        sample = sample_tissue(
            sources,
            mpp=mpp,
            force_mpp=force_mpp,
            masks=_broadcast_masks(mask, len(sources)),
            channel_axis=channel_axis,
            workers=self._resolve_workers(workers),
            **self.method.sampling_options,
        )
        (result,) = self.method.measure_samples([Result(sample)], stain, self._resolve_workers(workers))
        return result.get_value()

    def mapping(
        self,
        source: Sources,
        *,
        mpp: float | None = None,
        force_mpp: bool = False,
        mask: ArrayLike | None = None,
        channel_axis: int = -1,
        workers: int | None = None,
    ) -> PixelMap:
        """Measure a source once, for use on any of its pixels.

        Parameters
        ----------
        source : array, PIL image, path, Slide, or a list of them
            Several sources, such as the tiles of one slide, are pooled.
        mpp, force_mpp, mask, channel_axis
            As for `fit`.
        workers : int, optional
            The number of threads that read a slide.

        Returns
        -------
        StainMap
            If the source cannot be measured, the map is the identity, and its `status` gives the reason.
            The map of `dcgmm-spatial` is also callable, but has no look-up table. The map of one file records
            that file's `source_id`.

        Raises
        ------
        InputError
            If the source cannot be read, or `mask` does not match its aspect ratio.

        Examples
        --------
        >>> from isostain.phantom import phantom
        >>> image = phantom().image
        >>> mapping = Normalizer().mapping(image)
        >>> mapping.status, mapping(image[:64, :64]).shape
        ('measured', (64, 64, 3))
        """
        sources = list_sources(source)
        measurement = capture_result(
            self.measure,
            sources,
            mpp=mpp,
            force_mpp=force_mpp,
            mask=mask,
            channel_axis=get_image_channel_axis(source, channel_axis),
            stain=self.reference.stain,
            workers=workers,
        )
        mapping = self.method.build_map(measurement, self.reference)
        mapping.source_files = _get_paths(sources)
        if len(sources) == len(mapping.source_files) == 1:
            with suppress(InputError):  # an open slide stays readable after its file is moved
                mapping.source_id = compute_source_id(mapping.source_files[0])
        return mapping

    @overload
    def transform(
        self,
        image: ImageLike,
        *,
        mpp: float | None = ...,
        mask: ArrayLike | None = ...,
        channel_axis: int = ...,
        workers: int | None = ...,
        return_status: Literal[False] = ...,
    ) -> Pixels: ...

    @overload
    def transform(
        self,
        image: ImageLike,
        *,
        mpp: float | None = ...,
        mask: ArrayLike | None = ...,
        channel_axis: int = ...,
        workers: int | None = ...,
        return_status: Literal[True],
    ) -> tuple[Pixels, list[Status]]: ...

    def transform(
        self,
        image: ImageLike,
        *,
        mpp: float | None = None,
        mask: ArrayLike | None = None,
        channel_axis: int = -1,
        workers: int | None = None,
        return_status: bool = False,
    ) -> Pixels | tuple[Pixels, list[Status]]:
        """Normalize an image, or each image of a batch independently.

        A blank image is returned unchanged. So is tissue that cannot be measured, with a `FallbackWarning`.

        Parameters
        ----------
        image : array or PIL image
            (height, width, 3 or 4), with leading axes for a batch; uint8, uint16, or float from 0 to 1.
        mpp, mask, channel_axis
            As for `fit`.
        workers : int, optional
            The number of threads.
        return_status : bool
            Also return a list with the `Status` of each image, instead of emitting warnings.

        Returns
        -------
        ndarray
            A new array, of the image's shape and dtype.

        Raises
        ------
        InputError
            If the array is not an RGB image, or `mask` does not match its aspect ratio.

        Examples
        --------
        >>> from isostain.phantom import phantom
        >>> batch = np.stack([phantom((128, 128)).image, np.full((128, 128, 3), 244, np.uint8)])
        >>> out, statuses = Normalizer().transform(batch, return_status=True)
        >>> out.shape, [str(status.kind) for status in statuses]
        ((2, 128, 128, 3), ['measured', 'blank'])
        """
        mpp, thread_count = validate_mpp(mpp), self._resolve_workers(workers)
        statuses: list[Status] = []

        def normalize_pixels(pixels: Pixels) -> Pixels:
            masks = _broadcast_masks(mask, math.prod(pixels.shape[:-3]))
            out, statuses[:] = normalize_batch(self.method, self.reference, pixels, mpp, masks, thread_count)
            for index, status in enumerate(() if return_status else statuses):
                status.warn_if_fallback(
                    f"image {index} of the batch" if pixels.ndim > 3 else "the image", stacklevel=5
                )
            return out

        out = map_images(normalize_pixels, image, channel_axis)
        return (out, statuses) if return_status else out

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the method, its options and network, and the reference. The file holds no pixels.

        `assume_stain` is omitted, so that a shared reference never disables the stain screening.

        Parameters
        ----------
        path : path
            A JSON file. An existing reference there is replaced.
        overwrite : bool
            Also replace a file of another format. A template or the model is never replaced.

        Raises
        ------
        OutputError
            If the file cannot be written, or must not be replaced.

        Examples
        --------
        >>> Normalizer("reinhard").save("lab.json")
        """
        stored = self.to_stored_reference()
        stored = msgspec.structs.replace(stored, options=stored.options | {"assume_stain": None})
        # A loaded reference may be updated in place.
        inputs = (file for file in self.source_files if file not in self._reference_files)
        stored.write(path, overwrite=overwrite, inputs=inputs)

    def to_stored_reference(self) -> StoredReference:
        """Return the serializable state that determines this normalizer's output."""
        return StoredReference(
            self.name, StoredMeasurement.from_measurement(self.reference), msgspec.to_builtins(self.method)
        )

    @classmethod
    def load(cls, path: PathLike, *, assume_stain: str | None = None, workers: int | None = None) -> Self:
        """Load a reference written by `save` or `isostain fit`, in this release or an earlier one.

        Parameters
        ----------
        path : path
            A JSON reference file.
        assume_stain : str, optional
            Treat every image as this stain, overriding the screening.
        workers : int, optional
            As for a new `Normalizer`.

        Returns
        -------
        Normalizer

        Raises
        ------
        InputError
            If the file is missing, damaged, of another format, or from a newer release.

        Examples
        --------
        >>> Normalizer("reinhard").save("lab.json")
        >>> Normalizer.load("lab.json")
        Normalizer('reinhard')
        """
        stored = StoredReference.read(path)
        try:
            has_network = "model" in get_method_class(stored.method).__struct_fields__
            if has_network and not isinstance(stored.options.get("model"), dict):
                raise ValueError("it lacks the network that it was measured with")
            normalizer = cls(stored.method, workers=workers, **stored.options)
            normalizer.reference = reference = stored.template.to_measurement(normalizer.method)
            with np.errstate(divide="raise", invalid="raise"):
                identity_map = normalizer.method.build_map(Result(reference), reference)
                np.asarray_chkfinite(identity_map.apply(np.full((1, 1, 3), 0.5, np.float32)))
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        normalizer._reference_files = _get_paths([path])
        if assume_stain is not None:
            normalizer.method = configure_method(
                stored.method, stored.options | {"assume_stain": assume_stain}
            )
        return normalizer

    def _resolve_workers(self, workers: int | None) -> int | None:
        return self.workers if workers is None else workers


Normalizer.__doc__ = (
    f"{inspect.getdoc(Normalizer)}\n\nNotes\n-----\n::\n\n{indent(describe_options(), '    ')}"
)


def _select_usable_templates(
    results: Sequence[Measurement[Any] | UnmeasurableError | InputError], names: Sequence[str]
) -> list[Measurement[Any]]:
    """Return the measurements of the most common stain, and warn of the other templates unless they are blank.

    If no template was measured, raise the error of the first.
    """
    measurements = [result for result in results if isinstance(result, Measurement)]
    if not measurements:
        error = cast(Exception, results[0])
        error_type = InputError if isinstance(error, InputError) else UnmeasurableError
        hint = f"; {OTHER_STAINS_HINT}" if isinstance(error, OtherStainError) else ""
        raise error_type(f"the template {names[0]} cannot be used: {error}{hint}") from error
    majority_stain = mode(measurement.stain for measurement in measurements)
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Measurement) and result.stain != majority_stain:
            result = OtherStainError(f"it looks like {STAINS[result.stain]}, and the others {majority_stain}")
        if not isinstance(result, Measurement | NoTissueError):
            warnings.warn(f"the template {name} cannot be used: {result}", FallbackWarning, stacklevel=3)
    return [measurement for measurement in measurements if measurement.stain == majority_stain]


def _get_paths(sources: Iterable[object]) -> tuple[Path, ...]:
    """Return the distinct absolute paths of those `sources` that are paths or slides."""
    paths = (source.path if isinstance(source, Slide) else source for source in sources)
    return tuple(
        dict.fromkeys(Path(path).absolute() for path in paths if isinstance(path, str | os.PathLike))
    )


def _broadcast_masks(mask: ArrayLike | None, image_count: int) -> Sequence[ArrayLike | None]:
    """Return one mask per image, from a shared mask, a list of masks or a stack of masks."""
    if isinstance(mask, list | tuple) and any(item is None or np.ndim(item) == 2 for item in mask):
        masks = list(mask)
    elif mask is None or np.ndim(mask) <= 2:
        return [mask] * image_count
    else:
        masks = list(np.reshape(mask, (-1, *np.shape(mask)[-2:])))
    if len(masks) != image_count:
        raise InputError(f"expected a mask for each of {image_count} images, got {len(masks)}")
    return masks
