import os
import shutil
import signal

import pytest
import yaml
from huggingface_hub import ModelCard

import shardwise
from shardwise.api.reporting.report import Chart, Curve
from shardwise.runtime.trainer import Trainer

HOSTILE = "<img src=x onerror=alert(1)>{{7}}```"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for name in (HOSTILE, "plays"):
        (folder / f"{name}.txt").write_text(f"All of {name} is a stage. " * 30)
    options = {"data": sorted(folder.iterdir()), "validation_split_percentage": 20, "max_length": 32, "eval_steps": 2}
    options |= {"max_steps": 6, "lora_rank": 2, "run_name": f"</title><script>{HOSTILE}"}
    return shardwise.train(model=checkpoint("gpt2"), **options, output_dir=folder / "run").output_dir


@pytest.mark.skipif(not BROWSER, reason="no Chromium or Chrome on the PATH")
def test_in_a_browser_it_is_one_file_light_and_dark_and_text_stays_text(run):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 380, "height": 800})
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((run / "report.html").as_uri())
        assert (len(requests), complaints, page.locator("img, script").count()) == (1, [], 0)
        assert page.locator("h1").inner_text() == f"</title><script>{HOSTILE}"
        assert page.locator("figcaption b").count() == 6
        by_source = page.locator("figure", has_text="Evaluation loss by source")
        assert by_source.locator(".key").all_inner_texts() == [HOSTILE, "plays"]
        assert by_source.locator("circle").count() == 6
        assert all(line.bounding_box()["width"] > 50 for line in page.locator("polyline").all())
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        colours = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert colours == ["rgb(255, 255, 255)", "rgb(17, 20, 24)"]


def test_an_interrupted_run_has_a_report(checkpoint, tmp_path, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: (os.kill(os.getpid(), signal.SIGTERM), step(*args))[1])
    with pytest.raises(KeyboardInterrupt):
        shardwise.train(model=checkpoint("gpt2"), data=[{"text": "Hello"}], max_steps=9, output_dir=tmp_path)
    assert "1 of 9" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("values", [[0.0], [5e-5] * 3, [1.0, float("nan"), float("inf"), -2.0], range(100_000)])
def test_any_curve_lies_inside_its_axes(values):
    curve = Curve()
    for step, value in enumerate(values, 1):
        curve.add(step, value)
    drawn = Chart("", {"": curve})
    assert len(values) < 9 or all(y == x - 1 for x, y in curve.points)
    assert 0 < len(drawn.curves[""]) <= 400 and 2 <= len(drawn.y.ticks) <= 8
    assert all(0 <= drawn.x.percent(x) <= 100 and 0 <= drawn.y.percent(y) <= 100 for x, y in drawn.curves[""])


@pytest.mark.parametrize(("folder", "library"), [("model", "transformers"), ("adapter", "peft")])
def test_the_model_card_has_the_base_data_and_recipe_and_no_local_path(run, checkpoint, folder, library):
    card = ModelCard.load(run / folder / "README.md")
    recipe = yaml.safe_load(card.text.partition("## Recipe\n\n````yaml\n")[2].removesuffix("````\n"))
    assert (card.data.library_name, card.data.base_model) == (library, None)
    assert (recipe["model"], recipe["data"]) == (checkpoint("gpt2").name, [f"{HOSTILE}.txt", "plays.txt"])
    assert str(run.parent) not in card.content
