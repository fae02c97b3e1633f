"""Read the files of a git clone at one commit, with or without a work tree."""

import io
import subprocess
from pathlib import Path


class Clone:
    def __init__(self, directory: Path, commit: str = "HEAD") -> None:
        self._command = ["git", "-C", str(directory)]
        self.commit = self._run("rev-parse", commit).decode().strip()
        entries = self._run("ls-tree", "-r", "-z", self.commit).decode().split("\0")[:-1]
        self.object_ids = {path: header.split()[2] for header, path in (e.split("\t", 1) for e in entries)}

    def _run(self, *arguments: str, stdin: bytes | None = None) -> bytes:
        return subprocess.run(
            [*self._command, *arguments], input=stdin, capture_output=True, check=True
        ).stdout

    def read_files(self, paths: list[str]) -> list[bytes]:
        """Return the contents of each path. Raises `FileNotFoundError` if the clone lacks one."""
        requests = "".join(f"{self.object_ids.get(path, 'absent')}\n" for path in paths).encode()
        output, contents = io.BytesIO(self._run("cat-file", "--batch", stdin=requests)), []
        for path in paths:
            size = output.readline().split()[-1]
            if not size.isdigit():
                raise FileNotFoundError(f"{path} is not in the clone")
            contents.append(output.read(int(size) + 1)[:-1])
        return contents

    def read_file(self, path: str) -> bytes:
        return self.read_files([path])[0]
