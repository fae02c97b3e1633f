import html
import json
import os
import re
import shutil
import subprocess

import pytest


@pytest.fixture
def run_in_chromium(tmp_path):
    """Return a function that loads a page, whose script must replace the body with JSON, and returns that value."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + (
        " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    )
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]

    def load_page(source):
        page = tmp_path / "chromium.html"
        page.write_text(source, "utf-8")
        dom = subprocess.run(
            [*command, page.as_uri()], capture_output=True, check=True, timeout=120
        ).stdout.decode()
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    return load_page
