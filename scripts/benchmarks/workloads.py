"""Models of real shapes with random weights, made on the spot so that benchmarks need no download."""

import gc
import random
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

from vidllm.pipeline.flops import Flops

# hidden, intermediate, layers, heads, key-value heads, tied embeddings: Qwen2.5's, and two small ones.
LLMS = {
    "toy": (64, 128, 2, 4, 2, True),
    "small": (512, 2048, 4, 8, 2, True),
    "1.5b": (1536, 8960, 28, 12, 2, True),
    "3b": (2048, 11008, 36, 16, 2, True),
    "7b": (3584, 18944, 28, 28, 4, False),
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT_TOKENS, ANSWER_TOKENS = 50, 100
TOKENS_PER_FRAME = 196
MOST_FRAMES = 64


def flops(size: str, lora: bool = False) -> Flops:
    """The one count of useful work for every system. It is the trainer's own, for these shapes."""
    hidden, inner, layers, heads, kv_heads, _ = LLMS[size]
    weights, per_weight = layers * hidden * (2 * hidden * (1 + kv_heads / heads) + 3 * inner), 4 if lora else 6
    frame = 26 * (2 * 729 * 1152 * (4 * 1152 + 2 * 4304) + 4 * 729**2 * 1152)
    return Flops(frame, per_weight * weights, per_weight * hidden * 151936, 6 * layers * hidden)


def length(frames: int) -> int:
    return frames * TOKENS_PER_FRAME + 1 + PROMPT_TOKENS + ANSWER_TOKENS


def llm_config(size: str) -> tf.Qwen2Config:
    hidden, inner, layers, heads, kv_heads, tied = LLMS[size]
    return tf.Qwen2Config(
        vocab_size=2048 if size in ("toy", "small") else 151936,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
        max_position_embeddings=1 << 20,
    )


def tower_config(toy: bool) -> tf.SiglipVisionConfig:
    """SigLIP-SO400M at 384 pixels. With `tower_layer: -2`, 26 of its 27 layers run."""
    width, inner, layers, heads, edge = (32, 64, 3, 2, 56) if toy else (1152, 4304, 27, 16, 384)
    return tf.SiglipVisionConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        image_size=edge,
        patch_size=14,
        vision_use_head=False,
    )


def make_llm(root: Path, size: str) -> Path:
    folder = root / f"llm-{size}"
    if not (folder / "tokenizer.json").exists():
        save_random(tf.AutoModelForCausalLM, llm_config(size), folder)
        vocabulary = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
        tokenizer = tf.Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>", chat_template=CHATML)
        tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
    return folder


def make_tower(root: Path, toy: bool) -> Path:
    folder, config = root / ("tower-toy" if toy else "tower"), tower_config(toy)
    if not (folder / "preprocessor_config.json").exists():
        save_random(tf.AutoModel, config, folder)
        tf.SiglipImageProcessor(size={"height": config.image_size, "width": config.image_size}).save_pretrained(folder)
    return folder


def save_random(kind: Any, config: Any, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    gc.collect()


def mixed_steps(count: int) -> list[list[int]]:
    """Eight videos a step, of 8 to 64 frames. They differ in every step and always sum to 244 frames."""
    chance, steps = random.Random(0), []
    while len(steps) < count:
        if sum(drawn := [chance.randint(8, MOST_FRAMES) for _ in range(8)]) == 244:
            steps.append(drawn)
    return steps
