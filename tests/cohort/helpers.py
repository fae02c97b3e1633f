"""A job that copies text, and functions that write its inputs and read its results."""

import csv
from dataclasses import dataclass
from pathlib import Path

from isostain.cohort import Job, Outcome
from isostain.io import atomic_output


@dataclass
class CopyJob(Job):
    name = "copy"
    file_suffixes = frozenset({".png"})

    tag: str = "1"
    output_suffixes: tuple = (".png", ".txt")
    interrupt_at: str = ""
    on_first_input: object = None  # called while the first input is being processed

    def settings(self):
        return {"tag": self.tag}

    def suffixes(self, source, slide, requested_suffix):
        return (requested_suffix,) if requested_suffix else self.output_suffixes

    def measure_group(self, sources):
        return "+".join(Path(source).read_text() for source in sources)

    def run(self, task):
        text, on_first_input, self.on_first_input = task.source.read_text(), self.on_first_input, None
        if on_first_input:
            on_first_input()
        for output in task.outputs:
            with atomic_output(output) as partial:
                partial.write_text(f"{task.shared or text} {self.tag}")
            if "bad" in (text, self.tag) or self.tag == f"bad for {text}":
                raise ZeroDivisionError("after one output")
            if text == self.interrupt_at:
                raise KeyboardInterrupt
        return Outcome(details={"length": len(text)})


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read_results(directory="out", pattern="*.png"):
    return {
        path.relative_to(directory).as_posix(): path.read_text() for path in Path(directory).rglob(pattern)
    }


def read_table():
    with Path("out/copy-manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
