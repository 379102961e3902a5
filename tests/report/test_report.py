import base64
import html
import json
import math
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

import onnxshrink
from onnxshrink.contract import Point
from onnxshrink.report import plots, tables
from onnxshrink.report.document import Report
from onnxshrink.report.page import render_page
from onnxshrink.report.record import PassRecord
from tests.cases import CASES
from tests.helpers import shrink, tensors

STORED = Path(__file__).with_name("version1.json")  # As release 0.1.0 wrote it.
HOSTILE = [
    "<script>document.title='x'</script>",
    '"><img src=x onerror=alert(1)>',
    "[/bold][red]:smile:",
    "$\\frac{$ and $x^2$",
    "{{ 7 * 7 }} _層",
]
ESCAPE, SPELLED = "\x1b[2J\u202e\x00", "\\x1b[2J\\u202e\\x00"


@pytest.fixture(scope="module")
def full():
    """A report with every kind of content, and odd text wherever text goes."""
    names = [*HOSTILE, ESCAPE]
    step = PassRecord(
        spec=HOSTILE[0],
        seconds=1.0,
        weight_bytes=1000,
        multiplies=10,
        changed={name: name for name in names[:3]},
        untouched={name: name for name in names[3:]},
        notes=names,
        sensitivity={name: 10.0**-place for place, name in enumerate(names)},
        curve=[(0, 2.0), (10, 1.0), (20, 1.5)],
        frontier=[
            Point(name, 9000 - 999 * n, 9.0 - n, n / 4, n == 3) for n, name in enumerate(names)
        ],
    )
    old = Report.load(STORED)
    return replace(old, passes=[*old.passes, step], input_shapes={name: [1] for name in names})


def images(page):
    return [base64.b64decode(data) for data in re.findall(r'src="data:[^,]*,([^"]*)"', page)]


def words(svg):
    return {"".join(node.itertext()) for node in ElementTree.fromstring(svg).findall(".//{*}text")}


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part, strict=False))
    return whole == part


def test_a_report_of_the_first_release_opens_whole():
    report = Report.load(STORED)
    assert contains(report.to_dict(), json.loads(STORED.read_text()))
    assert report.after.memory_bytes is None
    page = render_page(report)
    assert "rank 32 of 512" in page and "32.84x smaller" in page and "Memory" not in page


def test_json_gives_the_report_back(full, tmp_path):
    full.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == full


def test_numbers_that_are_not_finite_are_null_and_still_open(full, tmp_path):
    step = replace(
        full.passes[-1],
        sensitivity={"a": math.nan},
        curve=[(0, math.inf)],
        frontier=[Point("a", 1, 1.0, math.inf)],
    )
    broken = replace(
        full, passes=[step], quality=replace(full.quality, drop=math.inf, passed=False)
    )
    broken.save(tmp_path / "r.json")
    json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    again = Report.load(tmp_path / "r.json")
    assert again.quality.drop == again.passes[0].frontier[0].drop == math.inf
    assert "Rejected" in render_page(again)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("<!DOCTYPE html>", "no JSON"),
        ("[1]", "no format_version"),
        ('{"format_version": 2}', "Upgrade"),
        ('{"format_version": 1}', "before: Field required"),
    ],
)
def test_what_is_no_report_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "r.json").write_text(text)
    with pytest.raises(onnxshrink.UsageError, match=message):
        Report.load(tmp_path / "r.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_opens_after_an_editor_has_saved_it(tmp_path, encoding):
    (tmp_path / "r.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert Report.load(tmp_path / "r.json") == Report.load(STORED)


def test_a_run_records_memory_apart_from_size_and_its_circumstances():
    model, _ = CASES["gemm_alpha_beta"]()
    report = shrink(model, "quant:mode=weight-only", seed=7).report
    stored = sum(array.nbytes for array in tensors(model).values())
    assert report.before.memory_bytes == stored
    assert report.after.bytes < stored / 3
    assert report.after.memory_bytes == pytest.approx(stored, rel=0.05)  # Floats once more.
    assert report.settings["seed"] == 7
    assert report.environment["numpy"] == np.__version__
    assert report.environment["cpu"] and 1 <= int(report.environment["cores"]) <= os.cpu_count()
    assert "Memory after load" in render_page(report)


def test_odd_text_stays_text_in_the_page_and_its_plots(full):
    page = render_page(full)
    assert (
        "<script" not in page and page.count("<img") == 3 and not re.search("[\x1b\u202e\0]", page)
    )
    assert all(name in html.unescape(page) for name in (*HOSTILE, SPELLED))
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    _, sensitivity, curve = map(words, images(page))
    assert {*HOSTILE, SPELLED} <= sensitivity
    assert "lowest: 1" in curve


def test_odd_text_stays_text_in_the_terminal(full):
    console = Console(width=400, force_terminal=True)
    with console.capture() as captured:
        console.print(*tables.summary(full))
    assert all(name in captured.get() for name in (*HOSTILE, SPELLED))
    assert "\x1b[2J" not in captured.get()


def test_the_frontier_is_a_file_of_its_own_that_repeats(full):
    others = [Point("_peer $1$", 5000, 3.0, 0.4)]
    svg, again = (plots.frontier(full.passes[-1].frontier, "points", 1.0, others) for _ in "12")
    assert svg == again
    shown = {text.replace("\N{ZERO WIDTH SPACE}", "") for text in words(svg)}
    assert {"_peer $1$", "chosen", "limit 1", "Drop (points)", "6"} <= shown


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_page_and_runs_nothing(full, tmp_path):
    full.save(tmp_path / "r.html")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "dump-dom"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", "enable-logging=stderr"]
    flags += [f"user-data-dir={tmp_path}/user", f"screenshot={tmp_path}/r.png"]
    flags += ["window-size=1100,3200"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "r.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "<title>onnxshrink report</title>" in done.stdout and "<script" not in done.stdout
    assert "CONSOLE" not in done.stderr  # Where a blocked script or request would be named.
    # Only the stars in the plots are orange to the right of the notes' borders.
    pixels = np.asarray(Image.open(tmp_path / "r.png").convert("RGB"))[:, 100:]
    rows = np.flatnonzero((pixels == (0xD9, 0x73, 0x0D)).all(axis=2).any(axis=1))
    assert np.ptp(rows) > 600  # From the frontier to the training curve.
