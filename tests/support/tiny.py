"""Tiny models with random weights in their real file formats, and small real videos."""

import json
from pathlib import Path

import av
import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = "what is in the video why a ball red blue green moves user assistant system it and then how many one two"
HIDDEN, EDGE = 32, 40
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # Large enough that attention and positions matter to the loss.
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": None,
}
LLMS = {
    "llama": lambda v: tf.LlamaConfig(vocab_size=v, tie_word_embeddings=True, **SIZES),
    "llama-untied": lambda v: tf.LlamaConfig(vocab_size=v, tie_word_embeddings=False, **SIZES),
    "deep": lambda v: tf.LlamaConfig(vocab_size=v, **SIZES | {"num_hidden_layers": 6}),
    # Like the real ones, Qwen has more embedding rows than tokens.
    "qwen2": lambda v: tf.Qwen2Config(vocab_size=v + 21, tie_word_embeddings=True, **SIZES),
    "qwen3-untied": lambda v: tf.Qwen3Config(vocab_size=v + 21, head_dim=16, tie_word_embeddings=False, **SIZES),
    "mistral": lambda v: tf.MistralConfig(vocab_size=v, sliding_window=24, tie_word_embeddings=True, **SIZES),
    "mistral-untied": lambda v: tf.MistralConfig(vocab_size=v, sliding_window=None, **SIZES),
    "gemma2": lambda v: tf.Gemma2Config(vocab_size=v, head_dim=8, attn_logit_softcapping=0.5, **SIZES),
    "lfm2": lambda v: tf.Lfm2Config(vocab_size=v, layer_types=["conv", "full_attention"], **SIZES),
    # DeepSpeed puts only partitions of a megabyte or more on NVMe.
    "wide": lambda v: tf.LlamaConfig(vocab_size=v, **SIZES | {"intermediate_size": 17000, "initializer_range": 0.05}),
    "phi": lambda v: tf.PhiConfig(vocab_size=v, **SIZES),  # Its head has a bias.
    "gpt2": lambda v: tf.GPT2Config(vocab_size=v, n_embd=HIDDEN, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1),
    "qwen3-moe": lambda v: tf.Qwen3MoeConfig(
        vocab_size=v, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, **SIZES
    ),
    "mixtral": lambda v: tf.MixtralConfig(vocab_size=v, num_local_experts=16, num_experts_per_tok=1, **SIZES),
}
VISION = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": EDGE, "patch_size": 8}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer(template=CHATML, specials=("<|im_start|>", "<|im_end|>"), spaces=False):
    """A byte-level BPE whose padding token is its end token; with `spaces`, one in SentencePiece's manner."""
    raw = Tokenizer(models.BPE())
    if spaces:
        raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        raw.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), *"\néß猫。🙂"]
    else:
        raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False)
    raw.train_from_iterator([WORDS], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token=specials[1], pad_token=specials[1], chat_template=template
    )


def bert_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    return tf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def shaken(model):
    """Initialisers leave norms at 1 and biases at 0, where a mix-up would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def make_model(name, folder):
    torch.manual_seed(sum(name.encode()))
    square, vision = {"height": EDGE, "width": EDGE}, VISION | {"intermediate_size": 40}
    if name in LLMS:
        words = tokenizer()
        parts = [shaken(tf.AutoModelForCausalLM.from_config(LLMS[name](len(words)))), words]
    elif name == "siglip":
        model = tf.SiglipModel(tf.SiglipConfig(vision_config=vision, text_config=TEXT))
        parts = [shaken(model), tf.SiglipImageProcessor(size=square)]
    elif name in ("clip", "clip-vision"):
        config = tf.CLIPConfig(vision_config=vision, text_config=TEXT)
        model = tf.CLIPModel(config) if name == "clip" else tf.CLIPVisionModel(config.vision_config)
        parts = [shaken(model), tf.CLIPImageProcessor(size={"shortest_edge": EDGE}, crop_size=square)]
    elif name == "dinov2":
        model = tf.Dinov2Model(tf.Dinov2Config(**VISION | {"image_size": 64}))
        parts = [shaken(model), tf.BitImageProcessor(size={"shortest_edge": 46}, crop_size=square)]
    elif name == "dinov3":
        model = tf.DINOv3ViTModel(tf.DINOv3ViTConfig(**vision, num_register_tokens=2))
        parts = [shaken(model), tf.DINOv3ViTImageProcessor(size=square)]
    elif name == "siglip2":
        sizes = {key: value for key, value in vision.items() if key != "image_size"}
        model = tf.Siglip2VisionModel(tf.Siglip2VisionConfig(**sizes, num_patches=16))
        parts = [shaken(model), tf.Siglip2ImageProcessor(patch_size=8, max_num_patches=25)]
    elif name == "vjepa2":
        sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3, "patch_size": 8, "crop_size": 32}
        predictor = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
        model = tf.VJEPA2Model(tf.VJEPA2Config(**sizes, **predictor, frames_per_clip=6, initializer_range=0.1))
        parts = [shaken(model), tf.VJEPA2VideoProcessor(crop_size=32)]
    elif name == "videomae":
        model = tf.VideoMAEForVideoClassification(tf.VideoMAEConfig(**vision, num_frames=4, initializer_range=0.1))
        parts = [shaken(model), tf.VideoMAEImageProcessor(size={"shortest_edge": EDGE}, crop_size=square)]
    elif name == "whisper":  # Its windows are 2 seconds.
        sizes = {"d_model": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 8, "encoder_layers": 2, "decoder_layers": 1}
        sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 1, "max_source_positions": 100}
        sizes |= {"vocab_size": 4, "max_target_positions": 4, "begin_suppress_tokens": None}
        sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
        model = tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes, num_mel_bins=20, init_std=0.2))
        parts = [shaken(model), tf.WhisperFeatureExtractor(20, chunk_length=2)]
    elif name.startswith("open_clip"):
        return make_open_clip(name, folder)
    elif name == "bert":
        words = bert_tokenizer()
        parts = [shaken(tf.BertForMaskedLM(tf.BertConfig(vocab_size=len(words), **BERT, **NO_DROPOUT))), words]
    elif name == "instructblip":
        words = bert_tokenizer()
        words.save_pretrained(folder / "qformer_tokenizer")
        config = tf.InstructBlipConfig(
            vision_config=vision | {"hidden_size": 20},
            qformer_config=BERT | NO_DROPOUT | {"vocab_size": len(words), "encoder_hidden_size": 20},
            text_config=LLMS["llama"](50).to_dict(),
            num_query_tokens=3,
        )
        model = shaken(tf.InstructBlipForConditionalGeneration(config))
        torch.nn.init.normal_(model.query_tokens)
        parts = [model]
    for part in parts:
        part.save_pretrained(folder)
    return folder


def make_open_clip(name, folder):
    """`open_clip-MODE` resizes in that mode; `open_clip-timm` has SigLIP's trunk."""
    import open_clip
    from safetensors.torch import save_file

    vision = {"image_size": EDGE, "layers": 3, "width": 24, "head_width": 12, "patch_size": 8}
    mode = name.partition("-")[2] or "shortest"
    if mode == "timm":
        sizes = {"embed_dim": 24, "depth": 3, "num_heads": 2, "patch_size": 8}
        vision = {"image_size": EDGE, "timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map"}
        vision |= {"timm_proj": "none", "timm_model_kwargs": sizes | {"img_size": EDGE}}
        mode = "squash"
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 24, "quick_gelu": "timm" not in name, "vision_cfg": vision, "text_cfg": text}
    preprocess = {"resize_mode": mode, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    save_file(shaken(open_clip.CLIP(**config)).state_dict(), folder / "open_clip_model.safetensors")
    return folder


def pictures(count, seed=0, height=48, width=64):
    """Smooth pictures that differ clearly from one another."""
    random = np.random.default_rng(seed)
    coarse = torch.from_numpy(random.uniform(0, 255, (count, 3, 3, 4)))
    fine = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return fine.permute(0, 2, 3, 1).to(torch.uint8).contiguous().numpy()


def tune(seconds, seed=0):
    """int16 samples at 16 kHz, in which each tenth of a second has a pitch and a loudness of its own."""
    random, count = np.random.default_rng(seed), round(seconds * 16000)
    pitch, loudness = (
        random.uniform(*span, count // 1600 + 1).repeat(1600)[:count] for span in [(0.05, 2), (1e3, 2e4)]
    )
    return (loudness * np.sin(pitch.cumsum()) + random.normal(0, 30, count)).astype(np.int16)


def _sound_packets(container, codec, samples):
    stream = container.add_stream(codec, rate=16000, layout="mono", format="s16")
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate, frame.pts = 16000, 0
    return lambda: [*stream.encode(frame), *stream.encode()]


def write_sound(path, samples):
    with av.open(str(path), "w") as file:
        file.mux(_sound_packets(file, "pcm_s16le", samples)())
    return Path(path)


def read_sound(path):
    """Return the samples that `write_sound` or `write_video` wrote, from -1 to 1, or None if there are none."""
    with av.open(str(path)) as file:
        if not file.streams.audio:
            return None
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]).astype(np.float32) / 32768


def write_video(path, seconds, seed=0, rate=5, height=48, width=64, sound=False):
    with av.open(str(path), "w") as video:
        stream = video.add_stream(
            "libx264", rate=rate, width=width, height=height, pix_fmt="yuv420p", options={"g": "8"}
        )
        track = _sound_packets(video, "flac", tune(seconds, seed)) if sound else list
        for picture in pictures(round(seconds * rate), seed, height, width):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        video.mux([*stream.encode(), *track()])
    return Path(path)


QWEN_7B = tf.Qwen2Config(
    hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, num_attention_heads=28, num_key_value_heads=4
)
