"""From a folder of clips to a report, with the commands alone."""

import re
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

import vidllm
from support.data import source, write_classes
from support.launching import ROOT, run
from support.questions import PAIRS
from support.runs import read_lines
from vidllm.cli import app, inputs
from vidllm.cli.init import recipe_names

MARKUP = "<img src=x onerror=alert(1)>"
QUESTION = "</dd><script>alert(1)</script> ${oc.env:HOME} why?"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f"{data}\n"


def test_init_train_and_report(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "clips", {"red": 8, MARKUP: 4})
    small = "video.num_frames=2", "train.epochs=2", "train.lr.llm=1e-6", "eval.max_new_tokens=2", "data.max_skipped=1"
    said = invoke(
        "init", "clips", "--model", model("smolvlm"), "--question", QUESTION, "--cpu", *small, "data.holdout=0.25"
    )
    assert "9 records to train on and 3 to evaluate on" in said
    with pytest.raises(vidllm.VidllmError, match="exists already"):
        invoke("init", "clips")
    config = vidllm.load_config("run.yaml")
    assert (config.data.train[0].question, config.eval.best, config.eval.every) == (QUESTION, "accuracy", 3)

    (tmp_path / (broken := f"clips/{inputs.splits(config).train[0].id}")).write_bytes(b"")
    done = run(["vidllm", "train", "--config", "run.yaml"])
    assert "Warning: The model is no better" in done.stderr and "Evaluation at step 0" in done.stdout
    assert re.search(r"[\d,]+ .*weights", done.stdout)
    logged = [re.sub(r"^[\d\-:, ]+", "", line) for line in (config.output_dir / "train.log").read_text().splitlines()]
    assert [line for line, count in Counter(logged).items() if count > 1 and "warn" in line.lower()] == []
    assert read_lines(config.output_dir / "metrics.jsonl")[-1]["cached_frames"] > 0

    shutil.copytree(config.output_dir, other := tmp_path / "runs/<b>", symlinks=True)
    (other / "config.yaml").write_text((other / "config.yaml").read_text().replace("rank: 16", "rank: 77"))
    with (other / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "loss": NaN}\n{"step": 7, "lo')
    invoke("report", config.output_dir, other)
    page = Page(config.output_dir / "report.html")
    for text in (MARKUP, QUESTION, "<b>", broken, "no better", "model.lora.rank\n16\n77", "Waiting for data", "66.7%"):
        assert text in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    pictures = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(pictures) == 2 * 3 * 4 and all(source.startswith("data:image/jpeg") for source in pictures)
    assert not re.search(r"\bnan\b", (config.output_dir / "report.html").read_text().split("<h2>Classes")[0])
    with pytest.raises(vidllm.VidllmError, match="not a run's output_dir"):
        invoke("report", "clips")


@pytest.mark.parametrize("recipe", recipe_names())
def test_init_keeps_a_recipes_settings(recipe, data, tmp_path):
    source(tmp_path, PAIRS, data)
    invoke("init", tmp_path / "train.json", "--media-root", data, "--recipe", recipe, "--out", tmp_path / "run.yaml")
    written, shipped = vidllm.load_config(tmp_path / "run.yaml"), vidllm.load_config(ROOT / f"configs/{recipe}.yaml")
    if recipe == "clips":  # It is fitted to the data.
        fitted = (
            "model.lora.tower=true",
            "train.lr.tower=1e-4",
            "train.lr.connector=1e-4",
            "train.warmup=0.1",
            "train.epochs=25",
            "video.augment.time=true",  # A question of how many rules the crop out.
        )
        shipped = vidllm.load_config(ROOT / "configs/clips.yaml", fitted)
    assert all(getattr(written, key) == getattr(shipped, key) for key in ("model", "video", "train"))
    assert [own.path for own in written.data.train] == [str(tmp_path / "train.json")]
