"""The prompt in training is the prompt at inference, under templates of every kind."""

import functools
import json

import hypothesis
import numpy as np
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from typer.testing import CliRunner

import vidllm
from support import ranks as ranks_module
from support import tiny
from support.data import source
from support.media import composed_processor, example_of
from support.runs import read_lines
from support.templates import ALWAYS_THINKS, BRACKETS, HEADERS, MAY_THINK, PARTS, THINKING, labelled_texts
from vidllm.cli import app
from vidllm.config import SamplingConfig
from vidllm.data.processing import answers
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.conversations import prompt_warnings
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample, VidllmError
from vidllm.export.exporter import export_model
from vidllm.scoring.answers import final_answer
from vidllm.types import FileRef, Media, Message, Sample, VisualTokenLayout

# Like LLaVA-OneVision's, it writes a space after the role, but not in the prompt for generating.
SPACED = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} ")
OPENS_A_THOUGHT = tiny.CHATML.replace("assistant\n{%", "assistant\n<think>\n{%")
NO_SYSTEM = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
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
    processor = composed_processor(chat, VisualTokenLayout(2), SamplingConfig(timestamps=True), 999)
    messages, media = (Message("user", "<video>\nwhy"), RED), (Media("video", (FileRef(str(data / "3s.mp4")),)),)
    example = example_of(processor, Sample(0, "", "", messages, media))
    before = [chat.tokenizer.decode(example.input_ids[:first]) for first in example.visual_positions[::2]]
    assert [text[-5:] for text in before] == ["0.4s:", "1.4s:", "2.4s:"]


@pytest.mark.parametrize("spaces", [False, True])
@pytest.mark.parametrize("template", [tiny.CHATML, PARTS, HYBRID], ids=["text", "parts", "reasoning"])
def test_turn_markers_in_text_stay_text_and_other_tokens_work(template, spaces):
    tokenizer = tiny.tokenizer(template, SPECIALS, spaces)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    chat, answer = (
        ChatFormat(tokenizer, {"enable_thinking": True}),
        "<think>a</think>a <video> at <|box_start|>1<|im_end|>",
    )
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
    ("template", "arguments", "answer", "reason"),
    [
        (HYBRID, {"enable_thinking": True}, "<think>a</think>step<think>b</think>c", "removes the text 'step'"),
        (tiny.CHATML, {}, RED._replace(reasoning_content="why"), "removes the reasoning_content 'why' of turn 2"),
        (HYBRID, {}, "<think>hm</think>red", "Set model.chat_template_kwargs.enable_thinking=true"),
    ],
)
def test_an_answer_that_cannot_be_trained_whole_is_refused(template, arguments, answer, reason):
    answer = Message("assistant", answer) if isinstance(answer, str) else answer
    with pytest.raises(BadSample, match=reason):
        chat_format(template, **arguments).encode([WHY, answer])


def test_other_text_that_the_template_removes_is_reported():
    messages = [Message("system", " be brief\n"), WHY, Message("assistant", " red\n"), WHY, RED]
    assert chat_format(NO_SYSTEM).encode(messages).removed == "the text 'be brief' of turn 1"
    assert not ChatFormat(tiny.tokenizer(HEADERS, ("<|start|>", "<|eot|>"))).encode(messages).removed


def test_an_argument_that_the_template_does_not_use_is_named():
    [warning] = prompt_warnings(chat_format(tiny.CHATML, enable_thinkng=True))
    assert "enable_thinkng has no effect" in warning


@functools.cache
def format_that_merges_line_breaks(template, thinks):
    """As in Qwen's tokenizers, two line breaks are one token, so a prompt that ends with one may lose its last."""
    raw = Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(Regex(r" ?\w+|\n+|."), "isolated")
    raw.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    raw.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=list(SPECIALS), initial_alphabet=alphabet, show_progress=False)
    raw.train_from_iterator([f"{tiny.WORDS}\n\n"], trainer)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token=SPECIALS[1], chat_template=template)
    tokenizer.add_tokens(["<think>", "</think>"])
    return ChatFormat(tokenizer, {"enable_thinking": thinks})


KINDS_OF_TEMPLATE = [
    *((template, False) for template in (tiny.CHATML, HYBRID, MAY_THINK, LATE_SYSTEM, SPACED, THINKING)),
    *((template, True) for template in (HYBRID, MAY_THINK, ALWAYS_THINKS, OPENS_A_THOUGHT)),
]


@hypothesis.settings(max_examples=200)
@given(
    st.sampled_from(KINDS_OF_TEMPLATE),
    st.lists(st.tuples(st.sampled_from(["red", "\nblue", "3", " it is"]), st.booleans()), min_size=1, max_size=4),
    st.booleans(),
)
def test_each_answer_is_trained_once_after_the_tokens_of_its_generation_prompt(kind, said, has_system):
    chat, thinks = format_that_merges_line_breaks(*kind), kind[1]
    messages = [Message("system", "be brief")] * has_system
    for answer, reasons in said:
        messages += [WHY, Message("assistant", f"<think>hm</think>{answer}" if reasons and thinks else answer)]
    trained = {}
    for part in chat.split(messages):
        tokens = chat.encode(part)
        edges = np.flatnonzero(np.diff(tokens.labelled, prepend=False, append=False)).reshape(-1, 2)
        for turn, (first, end) in zip((n for n, m in enumerate(part) if m.is_trained_on), edges, strict=True):
            history = [{"role": m.role, "content": m.content} for m in messages[:turn]]
            prompt = chat.tokenizer.apply_chat_template(history, add_generation_prompt=True, enable_thinking=thinks)
            assert turn not in trained and tokens.ids[:first].tolist() == prompt["input_ids"]
            trained[turn] = chat.tokenizer.decode(tokens.ids[first:end])
    for (answer, reasons), (_, text) in zip(said, sorted(trained.items()), strict=True):
        assert text.endswith("<|im_end|>") and ("hm" in text) == (reasons and thinks)
        assert final_answer(text.removesuffix("<|im_end|>"), chat.opens_thought) == answer.strip()


@pytest.mark.parametrize("kind", [kind for kind in KINDS_OF_TEMPLATE if kind[1]])
def test_a_later_answers_reasoning_does_not_stand_for_an_earlier_ones(kind):
    chat, messages = format_that_merges_line_breaks(*kind), [WHY, Message("assistant", "<think>hm</think>red")] * 2
    labelled = (tokens.ids[tokens.labelled] for tokens in map(chat.encode, chat.split(messages)))
    assert sum(chat.tokenizer.decode(ids).count("hm") for ids in labelled) == 2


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
    assert len(calls) == 4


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
    with pytest.raises(VidllmError, match=r"Set model\.chat_template_kwargs\.enable_thinking=true"):
        ranks(1).run(ranks_module.train, configure(*settings))

    config = configure(*settings, "train.steps=100", "model.chat_template_kwargs.enable_thinking=true")
    [told] = ranks(1).run(ranks_module.train, config)
    assert "template" not in told and read_lines(config.output_dir / "metrics.jsonl")[-1]["eval_accuracy"] == 1
    assert export_model(config.output_dir, tmp_path / "out") == "onevision"
    assert vidllm.load(tmp_path / "out").chat(data / "1s.mp4", "how many") == "<think>\none and one\n</think>\n\ntwo"
    stock = tf.AutoProcessor.from_pretrained(tmp_path / "out")
    prompt = stock.apply_chat_template([{"role": "user", "content": "why"}], add_generation_prompt=True)
    assert prompt == "2024<|im_start|>user\nwhy<|im_end|><|im_start|>assistant\n"
    with pytest.raises(VidllmError, match="enable_thinking was true and is now null"):
        ranks(1).run(ranks_module.train, configure(*settings, "train.steps=100", f"output_dir={config.output_dir}"))


def test_check_and_training_report_removed_text(ranks, configure, config_file, data, tmp_path, warnings):
    (tmp_path / "a.jinja").write_text(NO_SYSTEM)
    settings = source(tmp_path, [{"system": "hm", "question": "why", "answer": "red"}] * 3, data)
    settings = settings, f"model.chat_template={tmp_path / 'a.jinja'}"
    CliRunner().invoke(app, ["check", "--config", str(config_file), *settings], catch_exceptions=False)
    [warning] = warnings
    assert "removes the text 'hm' of turn 1" in warning and "from 3 samples" in warning
    assert ranks(1).run(ranks_module.train, configure(*settings))[0].count("removes the text") == 1


@pytest.mark.parametrize("special", [False, True])
def test_a_tokenizer_larger_than_the_embedding_is_refused(train, configure, config_file, tmp_path, special):
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny.make_model("llama", tmp_path))
    tokenizer.add_tokens(["<t0>"], special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(VidllmError, match=r"none for <t0>\. Call `model\.resize_token_embeddings"):
        train(1, configure(f"model.llm={tmp_path}"))
    done = CliRunner().invoke(app, ["check", "--config", str(config_file), f"model.llm={tmp_path}"])
    assert "none for <t0>" in str(done.exception)
