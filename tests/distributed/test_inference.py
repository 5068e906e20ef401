"""Batches and conversations give the answers of single questions."""

import pytest
from typer.testing import CliRunner

import vidllm
from support.data import llava_row
from support.reference import Reference
from vidllm.cli import app
from vidllm.vision.streaming import StreamingEncoder


@pytest.fixture(scope="module", params=["{type: mlp}", "{type: llama_vid, bert: BERT}"])
def config(request, train, configure, model):
    connector = f"model.connector={request.param.replace('BERT', model('bert'))}"
    train(1, config := configure(connector, "train.steps=1", "train.lr={connector: 0}"))
    return config


def test_a_batch_gives_each_questions_own_answer(config, data):
    asked = {"9s.mp4": "what moves?", "": "why?", "still.png": "what is in it and why?", "1s.mp4": "how many?"}
    videos, assistant = [(name and data / name) or None for name in asked], vidllm.load(config.output_dir)
    expected = [Reference(config).answer(llava_row(0, name, text, ""), data, 8) for name, text in asked.items()]
    assert assistant.chat_batch(videos, list(asked.values()), 8, batch_size=3) == expected
    assert [assistant.chat(*pair, 8) for pair in zip(videos, asked.values(), strict=True)] == expected


def test_a_conversation_remembers_streams_and_encodes_once(config, data, monkeypatch):
    reference, calls, real = Reference(config), [], StreamingEncoder.encode_each
    first = reference.answer(llava_row(0, "3s.mp4", "why?", ""), data, 6)
    second = reference.answer(llava_row(0, "3s.mp4", "why?", first, "and then?", ""), data, 6)
    monkeypatch.setattr(StreamingEncoder, "encode_each", lambda *args: calls.extend(args[1]) or real(*args))
    arguments = ["chat", str(config.output_dir), "--video", str(data / "3s.mp4"), "--max-new-tokens", "6"]
    done = CliRunner().invoke(app, arguments, input="why?\n\nand then?\n", catch_exceptions=False)
    assert done.stdout.split() == f"{first}\n{second}".split() and len(calls) == 1

    pieces = []
    whole = vidllm.load(config.output_dir).conversation(data / "3s.mp4").ask("why?", 40, on_text=pieces.append)
    assert "".join(pieces).strip() == whole and len(pieces) > 2
