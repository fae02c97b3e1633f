"""Measure the built-in reference with every method, at its defaults and over each option that affects it.

    python scripts/make_reference.py TEMPLATE...

docs/model-card.md names the templates. Run it again whenever a method or the shipped network changes.
"""

import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import isostain
from isostain.methods import METHODS, get_method_class
from isostain.normalization.reference import StoredMeasurement

# Ascending, with each default among them, and close enough for linear interpolation.
OPTION_VALUES: dict[str, list[float]] = {
    "protect_glass": [False],
    "classes": list(range(2, 17)),
    "iterations": [0, 1, 2, 4, 6, 10, 15, 20, 30, 50, 100],
    "percentile": [80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.97, 100],
    "darkest": [1.5, 1.75, 2, 2.3, 3, 4, 6],
    "alpha": [0, 0.03, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10],
    "beta": [0, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5],
    "least_kept": [0, 0.2, 0.4, 0.6, 0.8, 0.9, 1],
    "sparsity": [0.001, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5],
    "threshold": [0.5, 0.6, 0.75, 0.85, 0.9, 0.95, 0.99],
    "background": [0.01, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1],
}


def measure_templates(templates: list[Path], name: str, **options: Any) -> StoredMeasurement:
    return isostain.Normalizer(name, **options).fit(templates).to_stored_reference().template


def tabulate_option(templates: list[Path], name: str, option: str) -> list[tuple[float, StoredMeasurement]]:
    table = []
    for value in OPTION_VALUES[option]:
        measurement = measure_templates(templates, name, **{option: value})
        profile = {field: np.round(values, 7).tolist() for field, values in measurement.profile.items()}
        table.append((float(value), msgspec.structs.replace(measurement, profile=profile)))
    return table


def write_by_method(file_name: str, values: dict[str, Any]) -> None:
    lines = [msgspec.json.encode({name: value})[1:-1] for name, value in values.items()]
    (Path(isostain.__file__).with_name("normalization") / file_name).write_bytes(
        b"{\n" + b",\n".join(lines) + b"\n}\n"
    )


def main() -> None:
    templates = [Path(argument) for argument in sys.argv[1:]]
    write_by_method("reference.json", {name: measure_templates(templates, name) for name in METHODS})
    tables = {
        name: {
            option: tabulate_option(templates, name, option)
            for option in get_method_class(name).__struct_fields__
            if option in OPTION_VALUES
        }
        for name in METHODS
    }
    write_by_method("reference_options.json", tables)


if __name__ == "__main__":
    main()
