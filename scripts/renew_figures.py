"""Run benchmarks, and put the tables that they print into the manual.

    python scripts/renew_figures.py DATA [NAME...]

A page delimits the tables of benchmarks/NAME.py with `<!-- NAME ARGUMENTS -->` and `<!-- end -->`. By default all
are run, which takes about half an hour. Check the prose and the README against the new tables afterwards.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLE_PATTERN = re.compile(r"(<!-- (?!end )(\w+)([^>]*) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def render_tables(match, data_directory, names):
    marker, name, arguments = match.groups()
    if names and name not in names:
        return match[0]
    command = [sys.executable, ROOT / "benchmarks" / f"{name}.py", data_directory, *arguments.split()]
    output = subprocess.check_output(command, encoding="utf-8")
    rows = "".join(re.findall(r"^\|(?: |-).*\n", output, re.MULTILINE))  # peers print too
    tables = re.sub(r"\n(?=.*\n\|---)", "\n\n", rows)
    print(tables, flush=True)
    return marker + tables


if __name__ == "__main__":
    data_directory, *names = sys.argv[1:]
    for page in sorted(ROOT.glob("docs/*.md")):
        text = page.read_text("utf-8")
        if (
            updated_text := TABLE_PATTERN.sub(lambda match: render_tables(match, data_directory, names), text)
        ) != text:
            page.write_text(updated_text, "utf-8")
