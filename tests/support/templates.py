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
    "<|im_end|>{% endfor %}"
)


def labelled_texts(chat, messages):
    tokens = chat.encode(messages)
    runs = itertools.groupby(zip(tokens.labelled, tokens.ids, strict=True), key=lambda pair: pair[0])
    return [chat.tokenizer.decode([id_ for _, id_ in run]) for labelled, run in runs if labelled]
