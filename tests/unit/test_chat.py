"""Labels are each answer and its end-of-turn token, whatever the template and the tokenizer."""

import numpy as np
import pytest

from support import tiny
from support.templates import BRACKETS, HEADERS, PARTS, THINKING, labelled_texts
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Message

ANSWERS = ["é 猫。🙂", "  what is it", "a <video> ball\n\nuser "]
TURNS = [turn for answer in ANSWERS for turn in (Message("user", "what is it"), Message("assistant", answer))]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [f"{answer}<|im_end|>" for answer in ANSWERS]),
        (
            {"template": THINKING},
            [f"{'<think></think>' * (n == 2)}{answer}<|im_end|>" for n, answer in enumerate(ANSWERS)],
        ),
        (
            {"template": HEADERS, "specials": ("<|start|>", "<|eos|>", "<|eot|>", "<|head|>", "<|/head|>")},
            [f"{answer.strip()}<|eot|>" for answer in ANSWERS],
        ),
        (
            {"template": BRACKETS, "specials": ("<s>", "</s>"), "spaces": True},
            [f"{answer.strip()} </s>" for answer in ANSWERS],
        ),
    ],
    ids=["chatml", "thinking", "headers", "sentencepiece"],
)
def test_labels_are_the_answers_and_their_ends(arguments, expected):
    tokenizer = tiny.tokenizer(**arguments)
    chat = ChatFormat(tokenizer)
    texts = labelled_texts(chat, TURNS)
    assert ([text.lstrip(" ") for text in texts] if arguments.get("spaces") else texts) == expected
    stock = tokenizer.apply_chat_template([turn._asdict() for turn in TURNS])["input_ids"]
    assert chat.encode(TURNS).ids.tolist() == stock
    assert expected[0].endswith(tokenizer.decode(chat.end_of_turn))


@pytest.mark.parametrize("spaces", [False, True])
def test_text_splits_around_visual_tokens_as_around_a_stock_tag(spaces):
    chat, stock = ChatFormat(tiny.tokenizer(spaces=spaces)), tiny.tokenizer(spaces=spaces)
    stock.add_tokens(["<video>"], special_tokens=True)
    tokens = chat.encode([Message("user", f"what is {SPAN} in it")], prompt=True)
    turn = {"role": "user", "content": "what is <video> in it"}
    expected = stock.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
    assert np.where(tokens.spans, len(stock) - 1, tokens.ids).tolist() == expected
    assert len(chat.tokenizer) == len(stock) - 1


def test_a_template_of_typed_parts():
    chat = ChatFormat(tiny.tokenizer(PARTS))
    turns = [Message("user", f"{SPAN}\nwhy"), Message("assistant", "red")]
    tokens = chat.encode(turns)
    [at] = np.flatnonzero(tokens.spans)
    assert chat.tokenizer.decode(tokens.ids[:at]) == "<|im_start|>user "
    assert chat.tokenizer.decode(tokens.ids[at + 1 :]) == "\nwhy<|im_end|><|im_start|>assistant \nred<|im_end|>"
    assert labelled_texts(chat, turns) == ["red<|im_end|>"]


def test_a_template_that_refuses_a_sample_costs_that_sample():
    chat = ChatFormat(tiny.tokenizer(BRACKETS, ("<s>", "</s>"), spaces=True))
    with pytest.raises(BadSample, match="No system turn"):
        chat.encode([Message("system", "be brief"), *TURNS])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "never learn to stop"),
        ("{% for m in messages %", "chat template"),
    ],
)
def test_unusable_templates_are_refused(template, message):
    with pytest.raises(VidllmError, match=message):
        ChatFormat(tiny.tokenizer(template))


def test_an_end_of_sequence_token_with_the_id_zero_stops_generation():
    tokenizer = tiny.tokenizer(specials=("<eos>", "<|im_end|>", "<|im_start|>"))
    tokenizer.eos_token = "<eos>"
    assert ChatFormat(tokenizer).stop_ids == [1, 0]
