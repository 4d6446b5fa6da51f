import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from torch import nn

import autosolve
from costmodels.units import format_seconds
from tests.report.plans import HOSTILE, KINDS, hostile, planned, reloaded, stack


class Page(HTMLParser):
    """The tags, and the text of each section."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self._section = [], {None: []}, None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag in ("section", "script"):
            self._section = dict(attributes).get("id")

    def handle_data(self, text):
        self.texts.setdefault(self._section, []).append(text)


def page_of(plan, folder):
    plan.to_html(folder / "plan.html")
    return Page((folder / "plan.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_plan_has_all_but_the_comparison(kind, tmp_path):
    plan = planned(kind)
    texts = page_of(reloaded(plan, tmp_path), tmp_path).texts
    assert texts.keys() >= {"summary", "modules", "time", "timeline", "memory", "recipes", "data"}
    assert format_seconds(plan.step_time) in texts["summary"] and "aten.mm" in texts["time"]
    assert "needs the model" in "".join(texts["recipes"])


def test_a_fresh_plan_is_set_beside_the_recipes(tmp_path):
    texts = page_of(planned("cpu"), tmp_path).texts
    assert {"this plan", "--dp 2 --zero 3"} <= set(texts["recipes"])


def test_blocks_fold_only_where_they_are_placed_alike(tmp_path):
    pins = {"layers.[013].*.weight": "S0", "layers.2.*.weight": "S1"}
    plan = reloaded(autosolve.plan(*stack(), cluster="2xH100", mesh=(2,), pins=pins), tmp_path)
    names = page_of(plan, tmp_path).texts["modules"]
    assert names[names.index("0-1, 3") + 1] == "\N{MULTIPLICATION SIGN}3" and "2" in names
    assert [name for name in names if name in ("S0", "S1")][:4] == ["S0", "S0", "S1", "S1"]
    assert {"134.2M", "100.7M", "33.55M"} <= set(names)  # the parameters of four blocks, of three and of one


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    page = page_of(reloaded(hostile(), tmp_path), tmp_path)
    tags = [tag for tag, _ in page.tags]
    assert "img" not in tags and tags.count("script") == 2 and tags.count("title") == 1
    assert HOSTILE[0] in page.texts["modules"] and "Plan for <b>Net</b></title>" in page.texts[None]
    assert "<i> " in page.texts["modules"] and "<" not in page.texts["data"][0]
    assert all(own.get("href", "#")[0] == "#" and "src" not in own for _, own in page.tags)
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "plan.html").read_text(encoding="utf-8"))


def test_a_model_that_computes_nothing_has_a_page(tmp_path):
    plan = reloaded(autosolve.plan(nn.Identity(), (3,), cluster="1xH100"), tmp_path)
    assert "0 s" in page_of(plan, tmp_path).texts["summary"]


def test_a_bad_path_is_refused_before_any_solving(tmp_path):
    plan = hostile()
    with pytest.raises(autosolve.InputError, match="folder that exists"):
        plan.to_html(tmp_path / "nowhere" / "plan.html")
    assert "comparison" not in vars(plan._origin)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
@pytest.mark.parametrize("make", [hostile, lambda: planned("pipeline")], ids=["hostile", "pipeline"])
def test_a_browser_draws_the_charts(make, tmp_path):
    plan = reloaded(make(), tmp_path)
    plan.to_html(tmp_path / "plan.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom enable-logging=stderr" + " no-sandbox" * (
        hasattr(os, "geteuid") and not os.geteuid()
    )
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run([*command, (tmp_path / "plan.html").as_uri()], capture_output=True, text=True, timeout=120)
    page = Page(done.stdout)
    assert "CONSOLE" not in done.stderr and "img" not in dict(page.tags)
    # The script writes these last, from what it has drawn.
    assert {"forward", "backward", "compute", "communication"} <= set(page.texts["timeline"])
    assert {"weights", "activations"} <= set(page.texts["memory"])
    size, unit = re.search(r"peaks at ([\d.]+) (\w)iB", "".join(page.texts["memory"])).groups()
    assert float(size) * 1024 ** " KMG".index(unit) == pytest.approx(plan.peak_memory, rel=0.01)
