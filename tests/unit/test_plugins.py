"""Users' own connectors, record readers and scorers are found by name, and their mistakes are explained."""

import functools
import sys

import numpy as np
import pytest
import torch

import vidllm
from support.data import read
from support.plugin import Mean, MeanConfig
from vidllm import plugins
from vidllm.config import SourceConfig
from vidllm.data.dataset import Dataset
from vidllm.model.connectors import BUILT_IN, build_connector
from vidllm.model.connectors.checks import check_reloading

DIMS = vidllm.ConnectorDims(patches=25, vision_dim=24, llm_dim=32)
READER = """
import pathlib, vidllm
@vidllm.register_reader("{name}")
def read(path):
    for line in path.read_text().split():
        yield {{"video": pathlib.Path(line), "question": "why", "answer": "{answer}", "mood": ("calm",)}}
"""


def test_the_built_in_connectors_pass_the_check_and_keep_their_names(configure):
    assert tuple(BUILT_IN) == plugins.CONNECTORS.built_in
    for name in ("mlp", "perceiver"):
        vidllm.check_connector(build_connector(configure(f"model.connector.type={name}").model.connector, DIMS), DIMS)
        with pytest.raises(vidllm.VidllmError, match="cannot be registered"):
            vidllm.register_connector(name)(Mean)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda own, x, groups: Mean.forward(own, x, groups)[:, 1:], r"returns \[3, 4, 32\] .* call for \[3, 5, 32\]"),
        (lambda own, x, groups: (Mean.forward(own, x, groups),), "returns a tuple"),
        (lambda own, x, groups: Mean.forward(own, x.cumsum(0), groups), "mixes frame groups"),
        (lambda own, x, groups: Mean.forward(own, x - own.training * x.mean(0).detach(), groups), "mixes frame groups"),
        (lambda own, x, groups: Mean.forward(own, x / x.norm(dim=-1, keepdim=True), groups), "features of zeros"),
        (lambda own, x, groups: Mean.forward(own, x - x.mean(0), groups), "mixes frame groups"),
        (
            lambda own, x, groups: (
                Mean.forward(own, x, groups) if groups[0].question else x.sum() + torch.ones(len(x), 5, 32)
            ),
            r"does not always use linear\.weight, linear\.bias",
        ),
    ],
)
def test_a_connector_that_would_train_wrongly_is_refused(spoil, message):
    with pytest.raises(vidllm.VidllmError, match=message):
        vidllm.check_connector(type("Spoilt", (Mean,), {"forward": spoil})(MeanConfig(type="mean"), DIMS), DIMS)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.connector={type: maen}", "no connector 'maen'. Did you mean mean.* under `plugins`"),
        ("model.connector={type: mean, gian: 2}", "gian is not a setting of the mean connector. Did you mean gain"),
        ("model.connector={type: mean, gain: much}", r"model\.connector\.gain: .*number"),
        ("eval.scorers=[extra]", "eval.scorers: there is no scorer 'extra'"),
        ("eval={scorers: extra_letters, max_new_tokens: 0}", "no answers to score"),
        ("plugins=[not_installed_anywhere]", "there is no module not_installed_anywhere"),
        ("plugins=[gone.py]", "gone.py is not a file"),
        ("plugins=[a/b]", "neither a module's name nor the path"),
    ],
)
def test_mistakes_in_the_config_are_explained(configure, override, message):
    with pytest.raises(vidllm.VidllmError, match=message):
        configure(override)


@pytest.mark.parametrize("spelling", ["mine_{}", "mine_{}.py"], ids=["by_name", "by_path"])
def test_a_reader_in_the_working_folder_gives_records_like_any_other(configure, data, tmp_path, monkeypatch, spelling):
    name, before = tmp_path.name[-1] + str(len(spelling)), list(sys.path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"mine_{name}.py").write_text(READER.format(name="words", answer="red"))
    (tmp_path / "list.yaml").write_text("1s.mp4 3s.mp4")
    configure(f"plugins={spelling.format(name)}")
    dataset = Dataset([SourceConfig(path="list.yaml", format="words", media_root=str(data))], 0, "data.train")
    assert [(s.location, s.media[0].files[0].name, s.messages[1].content) for s in dataset] == [
        ("list.yaml:1", "1s.mp4", "red"),
        ("list.yaml:2", "3s.mp4", "red"),
    ]
    assert "mood" in dataset.warnings[0] and sys.path == before


def test_a_changed_reader_is_not_answered_from_the_cached_index(data, tmp_path):
    (tmp_path / "list.txt").write_text("1s.mp4")
    for answer in ("red", "blue"):
        (file := tmp_path / f"{answer}.py").write_text(READER.format(name="changing", answer=answer))
        plugins.import_plugins([str(file)])
        [sample] = read(tmp_path / "list.txt", format="changing", media_root=str(data))
        assert sample.messages[1].content == answer


def test_dropout_passes_the_check_and_mixing_behind_a_closed_gate_does_not():
    class Gated(Mean):
        def __init__(self, mixes):
            super().__init__(MeanConfig(type="mean"), DIMS)
            self.mixes, self.gate, self.dropout = mixes, torch.nn.Parameter(torch.zeros(1)), torch.nn.Dropout()

        def forward(self, x, groups):
            return self.dropout(super().forward(x + self.gate * (x.mean(0) if self.mixes else x), groups))

    vidllm.check_connector(Gated(mixes=False), DIMS)
    with pytest.raises(vidllm.VidllmError, match="mixes frame groups"):
        vidllm.check_connector(Gated(mixes=True), DIMS)


def test_random_values_that_are_not_saved_are_refused():
    connectors = [Mean(MeanConfig(type="mean"), DIMS) for _ in range(2)]
    check_reloading(*connectors, DIMS)
    for gain, connector in enumerate(connectors, 1):
        connector.register_buffer("gain", torch.tensor(gain), persistent=False)
    with pytest.raises(vidllm.VidllmError, match="not in its state_dict"):
        check_reloading(*connectors, DIMS)


@pytest.mark.parametrize("decorator", [vidllm.register_connector, vidllm.register_reader, vidllm.register_scorer])
def test_a_decorator_without_its_name_is_refused(decorator):
    with pytest.raises(vidllm.VidllmError, match="needs a name in parentheses"):
        decorator(Mean)


def test_a_reader_may_be_a_partial_and_yield_numpy_values(data, tmp_path):
    def rows(path, answer):
        yield {"video": np.str_("1s.mp4"), "question": "why", "answer": answer, "id": np.int64(7)}

    (tmp_path / "list.txt").touch()
    for answer in ("red", "blue"):
        vidllm.register_reader("rows")(functools.partial(rows, answer=answer))
        [sample] = read(tmp_path / "list.txt", format="rows", media_root=str(data))
        assert (sample.id, sample.messages[1].content) == (7, answer)


def test_a_connectors_own_settings_go_into_a_config():
    assert vidllm.Config(model={"connector": MeanConfig(type="mean", gain=2)}).model.connector.gain == 2
