"""Chat templates in the manner of published ones."""

import itertools

from support import tiny

HEADERS = (
    "<|start|>{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
)


BRACKETS = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system turn') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)


# Like a reasoning model's, it renders the last answer differently from the earlier ones.
THINKING = tiny.CHATML.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
)


# Like a stock LlavaOnevision's, it takes only typed parts and writes the videos first.
PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% for p in m.content | selectattr('type', 'equalto', 'video') %}"
    "<video>{% endfor %}{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ '\n' + p.text }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant \n' }}{% endif %}"
)


def labelled_texts(chat, messages):
    tokens = chat.encode(messages)
    runs = itertools.groupby(zip(tokens.labelled, tokens.ids, strict=True), key=lambda pair: pair[0])
    return [chat.tokenizer.decode([id_ for _, id_ in run]) for labelled, run in runs if labelled]


def thinking(generation_prompt):
    """Like Qwen's: only the answers after the last question have a thought, which may be empty."""
    return (
        "{% set last = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
        "{% for m in messages %}{% set text %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|>"
        "<|vision_end|>' }}{% endfor %}{% endif %}{% endset %}<|im_start|>{{ m.role }}{{ '\n' }}"
        "{% if m.role == 'assistant' %}{% if loop.index0 > last.question %}"
        "{{ '<think>\n' + (m.reasoning_content or text.rpartition('</think>')[0].replace('<think>', '')) | trim }}"
        "{{ '\n</think>\n\n' }}{% endif %}{{ text.rpartition('</think>')[2] | trim }}{% else %}{{ text }}{% endif %}"
        "<|im_end|>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}"
        + generation_prompt
        + "{% endif %}"
    )


MAY_THINK = thinking("{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}")
ALWAYS_THINKS = thinking("{{ '<think>\n' }}")
