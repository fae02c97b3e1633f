import re
from dataclasses import replace

import numpy as np
import pytest

from isostain import Normalizer
from isostain.errors import InputError
from isostain.evaluation import Case, evaluate_normalizers, find_cases
from isostain.evaluation.summary import Evaluation
from isostain.io import write_image
from isostain.phantom import LABORATORIES, phantom
from isostain.report.contents import build_color_page
from isostain.report.page import Entry

HTML_NAME = "</option></select><img src=x onerror=\"document.title='ran'\">{{7*7}}é.png"
MARKUP_GROUP = r"_<b>$\bad$ 病理"

# Runs after the page's own script, as a user would: click a preview, then move the slider.
USER_SCRIPT = """<script>addEventListener("load", async () => {
  const previews = document.querySelectorAll(".example")[1].querySelectorAll("img");
  previews[2].click();
  getElement("split").value = 20;
  getElement("split").dispatchEvent(new Event("input"));
  const broken = [...document.images].filter((image) => image.complete && !image.naturalWidth);
  document.body.textContent = JSON.stringify({
    displayed: [
      getElement("before").src === previews[0].src,
      getElement("after").src === previews[2].src,
      getElement("method-label").textContent,
    ],
    clip: getComputedStyle(getElement("before")).clipPath,
    names: [...getElement("image").options].map((option) => option.text),
    title: document.title,
    broken: broken.length,
    requests: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth > innerWidth,
  });
});</script>"""


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    cohort = tmp_path_factory.mktemp("cohort")
    for seed, lab in enumerate(["blue", "blue", "faded", "red", "red"]):
        sample = phantom((192, 192), seed=seed, staining=LABORATORIES[lab])
        write_image(cohort / "images" / lab / f"{seed}.png", sample.image)
        write_image(cohort / "masks" / lab / f"{seed}.png", sample.labels.astype(np.uint16))
    cases = find_cases(cohort / "images", mpp=0.5, masks=cohort / "masks")
    cases[0] = replace(cases[0], name=HTML_NAME, group=MARKUP_GROUP)
    cases[1] = replace(cases[1], name="not utf-8 \udcff.png", group="\x01\udcff")
    cases.append(Case(cohort / "missing.png", "<i>missing.png", mpp=0.5))
    return evaluate_normalizers(cases, [Normalizer(), Normalizer("reinhard")])


@pytest.fixture(scope="module")
def report_html(evaluation, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    build_color_page(evaluation).write(path)
    return path.read_text("utf-8")


def test_findings_precede_examples_and_names_are_escaped(report_html):
    assert report_html.index("&lt;i&gt;missing.png") < report_html.index("Before and after")
    assert "network's classes" not in report_html  # only dcgmm-spatial has them
    assert "<i>" not in report_html
    assert "<img src=x" not in report_html
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)', report_html))


def test_viewer_responds_to_input_in_chromium(report_html, run_in_chromium):
    state = run_in_chromium(report_html + USER_SCRIPT)
    assert HTML_NAME in state.pop("names")
    assert "80%" in state.pop("clip")
    assert state == {
        "displayed": [True, True, "reinhard"],
        "title": "Stain normalization report",
        "broken": 0,
        "requests": 0,
        "overflow": False,
    }


def test_report_of_ten_thousand_inputs_is_under_20_mb(evaluation, tmp_path):
    scores, count = evaluation.scores, 10_000
    cases = [
        replace(scores.cases[i % 5], name=f"{'<' * 500}{i}", group=f"case {i // 10}") for i in range(count)
    ]
    values = scores.values[np.arange(count) % 5]
    values["structure"][1::3] = 0.1
    excluded = {i: InputError("&" * 500) for i in range(0, count, 3)}
    page = build_color_page(Evaluation(replace(scores, cases=cases, values=values, excluded=excluded)))
    assert page.counts.startswith("Inputs: 10,000 · Scored: 6,666 · Failed: 3,334")
    assert len(page.examples) == 12
    noise = np.random.default_rng(0).integers(0, 256, (608, 608, 3), np.uint8)
    while previews := page.encode_previews({"noise": noise}, 608):
        page.examples.append(Entry("noise", previews))
    page.write(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 20e6
