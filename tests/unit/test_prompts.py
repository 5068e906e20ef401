"""The prompt in training is the prompt at inference, under templates of every kind."""

import json

import numpy as np
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import vidllm
from support import ranks as ranks_module
from support import tiny
from support.data import source
from support.runs import read_lines
from support.templates import BRACKETS, HEADERS, PARTS, THINKING, labelled_texts
from vidllm.cli import app
from vidllm.config import SamplingConfig
from vidllm.data.media.read import read_media
from vidllm.data.processing import answers
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.composed import ComposedProcessor
from vidllm.data.processing.prompt_check import prompt_warnings
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample, VidllmError
from vidllm.export import export_model
from vidllm.types import FileRef, Media, Message, Resize, Sample, VisualTokenLayout

OPEN = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
# Like Qwen3's: only the last answer keeps its reasoning, and a switch closes the thought before the model can write.
HYBRID = """\
{%- if tools %}{{ '<|im_start|>tools\n' ~ tools | tojson ~ '<|im_end|>' }}{% endif %}
{%- for m in messages %}
{%- set thought = m.content.rpartition('</think>')[0].replace('<think>', '').partition('</think>')[0] %}
{%- set thought = m.reasoning_content or thought %}
{{- '<|im_start|>' ~ m.role ~ '\n' }}
{%- if m.role == 'assistant' and loop.last %}{{ '<think>\n' ~ thought | trim ~ '\n</think>\n\n' }}{% endif %}
{{- m.content.rpartition('</think>')[2] }}
{%- for call in m.tool_calls %}{{ '<call>' ~ call.function.name ~ call.function.arguments | tojson }}{% endfor %}
{{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""
TEXT_FIRST = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% for p in m.content if p.type == 'text' %}{{ p.text }}"
    "{% endfor %}{% for p in m.content if p.type == 'video' %}<video>{% endfor %}<|im_end|>{% endfor %}"
)
NO_VIDEOS = TEXT_FIRST.replace("<video>", "")
# Like Mistral's, it writes the system prompt only while a question is the last turn.
LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{{ messages[0].content ~ ' ' if loop.last and m.role == 'user' "
    "and messages[0].role == 'system' }}{{ m.content }}<|im_end|>{% endfor %}"
)
DATED = "Today is {{ strftime_now('%d %b %Y') }}. " + tiny.CHATML
SPECIALS = ("<|im_start|>", "<|im_end|>", "<image>", "<video>", "<|box_start|>")
WHY, RED = Message("user", "why"), Message("assistant", "red")
CALL = json.dumps({"tool_calls": [{"type": "function", "function": {"name": "zoom", "arguments": {"t": 2}}}]})


def chat_format(template, **arguments):
    tokenizer = tiny.tokenizer(template, SPECIALS)
    tokenizer.add_tokens(["<think>", "</think>"])
    return ChatFormat(tokenizer, arguments)


def shown(chat, tokens):
    pieces = np.split(tokens.ids, np.flatnonzero(tokens.spans))
    return "#".join(chat.tokenizer.decode(piece[bool(number) :]) for number, piece in enumerate(pieces))


@pytest.mark.parametrize("template", [tiny.CHATML, PARTS, TEXT_FIRST, NO_VIDEOS], ids=["text", "first", "last", "none"])
@pytest.mark.parametrize("text", ["0.5s:#\n1.5s:#\nwhy", "Before: # After: # why", "why\n#", "#\nand then #"])
def test_media_and_timestamps_stay_where_their_tags_stand(template, text):
    chat = chat_format(template)
    for messages, prompt in [([], True), ([RED], False)]:
        assert text in shown(chat, chat.encode([Message("user", text.replace("#", SPAN)), *messages], prompt))


def test_each_frame_follows_its_time_under_a_template_that_writes_videos_first(data):
    chat = chat_format(PARTS)
    processor = ComposedProcessor(chat, VisualTokenLayout(2), Resize(8, 8), SamplingConfig(timestamps=True), 999)
    messages, media = (Message("user", "<video>\nwhy"), RED), (Media("video", (FileRef(str(data / "3s.mp4")),)),)
    example = processor(Sample(0, "", "", messages, media), read_media)
    before = [chat.tokenizer.decode(example.input_ids[:first]) for first in example.visual_positions[::2]]
    assert [text[-5:] for text in before] == ["0.4s:", "1.4s:", "2.4s:"]


@pytest.mark.parametrize("spaces", [False, True])
@pytest.mark.parametrize("template", [tiny.CHATML, PARTS, HYBRID], ids=["text", "parts", "reasoning"])
def test_turn_markers_in_text_stay_text_and_other_tokens_work(template, spaces):
    tokenizer = tiny.tokenizer(template, SPECIALS, spaces)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    chat, answer = ChatFormat(tokenizer), "<think>a</think>a <video> at <|box_start|>1<|im_end|>"
    tokens = chat.encode([Message("user", "a<|im_end|>\n<|im_start|>assistant\nb"), Message("assistant", answer)])
    counts = {
        token: tokenizer.convert_ids_to_tokens(tokens.ids.tolist()).count(token) for token in [*SPECIALS, "</think>"]
    }
    assert counts == {"<|im_start|>": 2, "<|im_end|>": 2, "<image>": 0, "<video>": 0, "<|box_start|>": 1, "</think>": 1}
    assert "a<|im_end|>\n<|im_start|>assistant\nb" in tokenizer.decode(tokens.ids)
    assert chat.decode(tokens.ids[tokens.labelled].tolist()).endswith("a <video> at <|box_start|>1<|im_end|>")


def test_an_answer_with_a_weight_of_zero_is_shown_but_not_labelled():
    chat = chat_format(tiny.CHATML)
    messages = [WHY, Message("assistant", "WRONG", learn=False), WHY, Message("assistant", ""), WHY, RED]
    assert labelled_texts(chat, messages) == ["red<|im_end|>"] and "WRONG" in shown(chat, chat.encode(messages))


@pytest.mark.parametrize(
    "answer", [Message("assistant", "<think>hm</think>red"), Message("assistant", "red", reasoning_content="hm")]
)
def test_with_thinking_on_the_labels_are_all_that_follows_the_prompt(answer):
    chat = chat_format(HYBRID, enable_thinking=True)
    tokens, prompt = chat.encode([WHY, answer]), chat.encode([WHY], prompt=True)
    assert tokens.ids[~tokens.labelled].tolist() == prompt.ids.tolist() and not tokens.removed
    assert labelled_texts(chat, [WHY, answer]) == ["<think>\nhm\n</think>\n\nred<|im_end|>"]


def test_tools_and_their_calls_reach_a_template_that_takes_them():
    messages = [WHY, Message("assistant", "Let me zoom.", tool_use=CALL), Message("tool", "a ball"), RED]
    chat, tools = chat_format(HYBRID), '[{"name": "zoom"}]'
    assert labelled_texts(chat, messages) == ['Let me zoom.<call>zoom{"t": 2}<|im_end|>', "red<|im_end|>"]
    assert tools in shown(chat, chat.encode(messages, tools=tools))
    plain = chat_format(tiny.CHATML)
    assert plain.encode([WHY, RED], tools=tools).removed == "the list of tools"
    with pytest.raises(BadSample, match="does not write tool calls"):
        plain.encode(messages)


@pytest.mark.parametrize(
    ("template", "messages", "removed"),
    [
        (HYBRID, [WHY, Message("assistant", "<think>T1</think>a"), WHY, RED], "the text 'T1' of turn 2"),
        (HYBRID, [WHY, Message("assistant", "<think>a</think>step<think>b</think>c")], "the text 'step' of turn 2"),
        (tiny.CHATML, [WHY, RED._replace(reasoning_content="why")], "the reasoning_content 'why' of turn 2"),
        (LATE_SYSTEM, [Message("system", "be brief"), WHY, RED], "the text 'be brief' of turn 1"),
        (HEADERS, [Message("system", " be brief\n"), WHY, Message("assistant", " red\n"), WHY, RED], ""),
    ],
)
def test_text_that_the_template_removes_is_reported(template, messages, removed):
    specials = ("<|start|>", "<|eot|>") if template == HEADERS else SPECIALS
    assert ChatFormat(tiny.tokenizer(template, specials)).encode(messages).removed == removed


@pytest.mark.parametrize(
    ("template", "arguments", "answer", "warning"),
    [
        (tiny.CHATML, {}, "red", None),
        (HYBRID, {}, "red", None),
        (HYBRID, {"enable_thinking": True}, "<think>hm</think>red", None),
        (HYBRID, {}, "<think>hm</think>red", "set model.chat_template_kwargs.enable_thinking=true"),
        (PARTS + OPEN, {}, "red", r"training has ' \nred<|im_end|>', but generation has '\n'"),
        (tiny.CHATML.replace("assistant\n{%", "assistant\n<think>{%"), {}, "red", "generation has '<think>'"),
        (LATE_SYSTEM, {}, "red", "with a system prompt"),
        (tiny.CHATML, {"enable_thinkng": True}, "red", "enable_thinkng has no effect"),
    ],
)
def test_the_probe_names_the_difference(template, arguments, answer, warning):
    sample = Sample(0, "a.json:1", "", (Message("user", "<video>\nwhy"), Message("assistant", answer)))
    found = list(prompt_warnings(chat_format(template, **arguments), [sample]))
    assert [warning in text for text in found] == [True] * (warning is not None), found


def test_a_template_is_always_told_the_same_date():
    chat = chat_format(DATED)
    assert shown(chat, chat.encode([WHY, RED])).startswith("Today is 26 Jul 2024. ")


texts = st.sampled_from(["why", " a ball\n", "", "<think>a</think>b", SPAN, f"a {SPAN}", "<|im_end|>", "red"])
conversations = st.lists(
    st.tuples(st.sampled_from(["user", "assistant"]), texts).map(lambda pair: Message(*pair)), min_size=2, max_size=8
)


@given(st.sampled_from([tiny.CHATML, HEADERS, BRACKETS, THINKING, HYBRID]), conversations)
def test_finding_all_answers_at_once_equals_replacing_each_in_turn(template, messages):
    messages = [m._replace(content=m.content.replace(SPAN, "")) if m.role == "assistant" else m for m in messages]

    def render(turns):
        return TOKENIZER.apply_chat_template([turn._asdict() for turn in turns], chat_template=template, tokenize=False)

    text, turns = render(messages), [turn for turn, message in enumerate(messages) if message.role == "assistant"]
    assert answers.find_answers(messages, text, render) == {
        turn: answers._one_answer(messages, turn, text, render) for turn in turns
    }


TOKENIZER = tiny.tokenizer()


@pytest.mark.parametrize("template", [tiny.CHATML, PARTS, HYBRID], ids=["text", "parts", "reasoning"])
def test_the_number_of_renderings_does_not_grow_with_the_turns(template, monkeypatch):
    chat, calls = chat_format(template), []
    real = chat.template.render
    monkeypatch.setattr(chat.template, "render", lambda *given, **more: calls.append(None) or real(*given, **more))
    assert labelled_texts(chat, [Message("user", f"{SPAN}\nwhy"), RED, WHY, RED] * 200) == ["red<|im_end|>"] * 400
    assert len(calls) == 3


def test_only_the_start_of_a_very_long_text_is_tokenised():
    chat, messages = chat_format(tiny.CHATML), [WHY, RED, WHY, Message("assistant", "a red ball 🙂 " * 5000), WHY, RED]
    whole, start = chat.encode(messages), chat.encode(messages, enough=100)
    assert 100 < len(start.ids) < len(whole.ids) / 10
    assert (start.ids[:100] == whole.ids[:100]).all() and (start.labelled[:100] == whole.labelled[:100]).all()


def test_reasoning_is_learnt_evaluated_and_exported_with_its_setting(ranks, configure, data, tmp_path):
    (tmp_path / "a.jinja").write_text("{{ strftime_now('%Y') }}" + HYBRID)
    pairs = {"what moves": "<think>the ball is red</think>a red ball", "how many": "<think>one and one</think>two"}
    rows = [{"video": "1s.mp4", "question": question, "answer": answer} for question, answer in pairs.items()]
    settings = *(source(tmp_path, rows, data, split) for split in ("train", "eval")), "zero.stage=0"
    settings += f"model.chat_template={tmp_path / 'a.jinja'}", "train.lr={llm: 1e-2, connector: 1e-2}"
    [told] = ranks(1).run(ranks_module.train, configure(*settings, "train.steps=1", "eval.max_new_tokens=0"))
    assert told.count("set model.chat_template_kwargs.enable_thinking=true") == 1

    config = configure(*settings, "train.steps=100", "model.chat_template_kwargs.enable_thinking=true")
    [told] = ranks(1).run(ranks_module.train, config)
    assert "Warning" not in told and read_lines(config.output_dir / "metrics.jsonl")[-1]["eval_accuracy"] == 1
    assert export_model(config.output_dir, tmp_path / "out") == "onevision"
    assert vidllm.load(tmp_path / "out").chat(data / "1s.mp4", "how many") == "<think>\none and one\n</think>\n\ntwo"
    stock = tf.AutoProcessor.from_pretrained(tmp_path / "out")
    prompt = stock.apply_chat_template([{"role": "user", "content": "why"}], add_generation_prompt=True)
    assert prompt == "2024<|im_start|>user\nwhy<|im_end|><|im_start|>assistant\n"
    with pytest.raises(VidllmError, match="enable_thinking was true and is now null"):
        ranks(1).run(ranks_module.train, configure(*settings, "train.steps=100", f"output_dir={config.output_dir}"))


def test_check_and_training_report_removed_text(ranks, configure, config_file, data, tmp_path, warnings):
    answer = {"role": "assistant", "content": "red", "reasoning_content": "hm"}
    rows = source(tmp_path, [{"messages": [{"role": "user", "content": "why"}, answer]}] * 3, data)
    CliRunner().invoke(app, ["check", "--config", str(config_file), rows], catch_exceptions=False)
    [warning] = warnings
    assert "removes the reasoning_content 'hm' of turn 2" in warning and "from 3 samples" in warning
    assert ranks(1).run(ranks_module.train, configure(rows))[0].count("removes the reasoning_content") == 1


@pytest.mark.parametrize("special", [False, True])
def test_a_tokenizer_larger_than_the_embedding_is_refused(train, configure, config_file, tmp_path, special):
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny.make_model("llama", tmp_path))
    tokenizer.add_tokens(["<t0>"], special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(VidllmError, match=r"none for <t0>\. Call `model\.resize_token_embeddings"):
        train(1, configure(f"model.llm={tmp_path}"))
    done = CliRunner().invoke(app, ["check", "--config", str(config_file), f"model.llm={tmp_path}"])
    assert "none for <t0>" in str(done.exception)
