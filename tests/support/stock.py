"""A released model trained by transformers and torch alone: its own class and processor, one sample at a time."""

import json
import re
from pathlib import Path

import av
import numpy as np
import torch
import transformers as tf
from PIL import Image
from transformers.video_utils import VideoMetadata

from support.experts import inject_peft
from support.families import stock_class
from support.reference import sample_frames
from support.tiny import read_sound
from vidllm.compat.transformers import omni_track_arguments, use_torch_delta_rules, with_masks_of_generation

# What makes a processor sample as its makers recommend, where it takes every frame by default.
RECOMMENDED = {"qwen2_vl": {"fps": 2}, "qwen2_5_vl": {"fps": 2}, "internvl": {"num_frames": 8}}
RECOMMENDED |= {"qwen2_5_omni_thinker": {"fps": 2}, "qwen3_omni_moe_thinker": {"fps": 2}, "gemma4": {"num_frames": 4}}
RECOMMENDED["gemma4_unified"] = RECOMMENDED["gemma4"]
CONNECTOR = re.compile(
    r"(?<!vit_)merger|downsample|multi_modal_projector|\.connector\.|image_newline|embedding_projection|audio_tower\.proj"
)
TOWER = re.compile(r"\bvisual\.|vision_tower|vision_model|embed_vision")


def decode(path):
    with av.open(str(path)) as video:
        rate = float(video.streams.video[0].average_rate)
        frames = np.stack(
            [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in video.decode(video=0)]
        )
    return frames, VideoMetadata(len(frames), rate, duration=len(frames) / rate)


def conversation(row, root):
    """Return a LLaVA record's messages with typed parts, and the paths of its images and videos."""
    paths = {
        kind: [Path(root, name) for name in np.atleast_1d(row.get(kind, []))] for kind in ("image", "video", "audio")
    }
    turns = [turn["value"] for turn in row["conversations"]]
    if any(paths.values()) and not re.search("<video>|<image>|<audio>", "".join(turns)):
        turns[0] = "<video>" + turns[0]
    only = [kind for kind in paths if paths[kind]]
    messages = []
    for number, text in enumerate(turns):
        pieces = re.split("<(video|image|audio)>\n?", text)
        parts = [
            {"type": only[0] if len(only) == 1 else piece} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        messages.append({"role": ("user", "assistant")[number % 2], "content": parts})
    return messages, paths


class Stock:
    def __init__(self, folder, as_stored=False, **sampling):
        """`sampling` goes to the processor's `sample_frames`. With `as_stored`, its own settings decide."""
        self.model = stock_class(folder).from_pretrained(folder, dtype=torch.float32)
        use_torch_delta_rules(self.model)
        self.processor = tf.AutoProcessor.from_pretrained(folder)
        self.kind, self.sampling, self.as_stored = self.model.config.model_type, sampling, as_stored
        if "glm" in self.kind and sampling:
            settings = self.processor.video_processor.to_dict() | {
                "max_duration": sampling.pop("max_frames") // 2 * 2 / sampling["fps"]
            }
            self.processor.video_processor = tf.Glm4vVideoProcessor(**settings)
        self.hears = getattr(self.model.config, "audio_config", None) is not None
        for name, weight in self.model.named_parameters():
            weight.requires_grad_("audio_tower" not in name or CONNECTOR.search(name) is not None)
        self.own_rule = (
            (sampling["fps"], sampling["max_frames"]) if "minicpm" in self.kind and "fps" in sampling else None
        )
        if most := sampling.pop("max_frames", None):
            setattr(self.processor.video_processor, "max_frames" if "qwen" in self.kind else "num_frames", most)

    def sampled(self, path):
        frames, metadata = decode(path)
        if len(frames) == 1:  # Qwen2-VL's processor cannot sample from it.
            indices = [0]
        elif self.own_rule:  # Its processor knows no other rate than its own.
            indices = [round(time * metadata.fps) for time in sample_frames(path, *self.own_rule)[1]]
        else:
            options = (
                {"fps": self.processor.video_processor.fps}
                if self.as_stored
                else self.sampling or RECOMMENDED.get(self.kind, {})
            )
            if self.kind.startswith(("internvl", "gemma4")) and self.sampling.get(
                "fps"
            ):  # It takes a rate or a number, but not both.
                wanted = max(int(metadata.duration * options["fps"]), 1)
                options = {"num_frames": min(wanted, self.processor.video_processor.num_frames)}
            options = options | (
                {"num_frames": min(options["num_frames"], len(frames))} if "num_frames" in options else {}
            )
            indices = np.asarray(self.processor.video_processor.sample_frames(metadata, **options)).tolist()
        if len(indices) == 1 and self.kind.startswith(
            ("qwen3_v", "qwen3_5", "glm")
        ):  # Its processor refuses a single frame.
            indices *= 2
        metadata.frames_indices = indices
        return frames[indices], metadata

    def inputs(self, row, root, prompt=False):
        messages, paths = conversation(row, root)
        sounds, has_track = self.sounds(messages, paths)
        text = self.processor.apply_chat_template(messages[:-1] if prompt else messages, add_generation_prompt=prompt)
        if self.kind.startswith("qwen3"):
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        media = {"images": [[Image.open(path).convert("RGB") for path in paths["image"]]]} if paths["image"] else {}
        if paths["video"]:
            videos, metadata = zip(*map(self.sampled, paths["video"]), strict=True)
            media |= {"videos": [list(videos)], "video_metadata": list(metadata), "do_sample_frames": False}
        media |= (
            {"audio": sounds, "audio_kwargs": {"truncation": self.kind == "qwen2_5_omni_thinker"}} if sounds else {}
        )
        of_model = {}
        if "omni" in self.kind and paths["video"]:
            of_videos = {key: media.pop(key) for key in ("video_metadata", "do_sample_frames")}
            of_videos |= {
                "size": dict(self.processor.video_processor.size),
                "fps": len(videos[0]) / metadata[0].duration,
            }
            media |= {"videos_kwargs": of_videos} | (omni_track_arguments(self.processor) if has_track else {})
            of_model = {"use_audio_in_video": has_track}
        inputs = self.processor(text=[text], **media, add_special_tokens=False, return_tensors="pt")
        return {
            key: value for key, value in inputs.items() if key not in ("token_type_ids", "video_metadata")
        } | of_model

    def sounds(self, messages, paths):
        """Return the sounds in their order, and whether a video has one. Gemma gets a part for that."""
        sounds, has_track, waiting = [], False, {kind: iter(own) for kind, own in paths.items()}
        for message in messages if self.hears else ():
            for part in list(message["content"]):
                if (
                    part["type"] in ("video", "audio")
                    and (sound := read_sound(next(waiting[part["type"]]))) is not None
                ):
                    sounds.append(sound)
                    has_track |= part["type"] == "video"
                    if part["type"] == "video" and "gemma4" in self.kind:
                        place = next(place for place, other in enumerate(message["content"], 1) if other is part)
                        message["content"].insert(place, {"type": "audio"})
        return sounds, has_track

    def labels(self, ids):
        """Label from each answer's first token to its end of turn."""
        pieces = [self.processor.tokenizer.decode([id_]) for id_ in ids.tolist()]
        ends, labels = np.cumsum([len(piece) for piece in pieces]), torch.full_like(ids, -100)
        turn = r"(?:assistant\n|Assistant:)(.*?(?:<\|im_end\|>|<end_of_utterance>))"
        for answer in re.finditer(turn, "".join(pieces), re.DOTALL):
            own = torch.from_numpy((ends > answer.start(1)) & (ends <= answer.end(1)))
            labels[own] = ids[own]
        return labels

    def forward(self, inputs):
        return self.model(**with_masks_of_generation(self.model, inputs), use_cache=False).logits[0]

    def loss(self, rows, root):
        total, count = 0, 0
        for row in rows:
            inputs = self.inputs(row, root)
            labels = self.labels(inputs["input_ids"][0])[1:]
            logits = self.forward(inputs)[:-1]
            total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            count += (labels != -100).sum()
        return total / count

    def answer(self, row, root, tokens):
        inputs = self.inputs(row, root, prompt=True)
        stop = self.processor.tokenizer.eos_token_id
        cache = {"cache_implementation": "static"} if self.kind == "gemma4_unified" else {}  # For the meant masks.
        ids = self.model.generate(
            **inputs,
            **cache,
            max_new_tokens=tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=stop,
            pad_token_id=stop,
        )
        return ids[0, inputs["input_ids"].shape[1] :].tolist()

    def add_adapters(self, lora, seed):
        """Give the decoder's layers peft's adapters, and freeze the rest of the LLM."""
        decoder = self.model.get_decoder()
        linear = (name for name, module in decoder.layers.named_modules() if type(module) is torch.nn.Linear)
        inject_peft(decoder, lora, [*{name.rpartition(".")[2] for name in linear if "router" not in name}], seed)
        self.model.get_output_embeddings().requires_grad_(False)

    def parts(self):
        found = {"connector": {}, "tower": {}, "llm": {}}
        for name, weight in self.model.named_parameters():
            if "audio_tower" not in name or CONNECTOR.search(name):
                found["connector" if CONNECTOR.search(name) else "tower" if TOWER.search(name) else "llm"][name] = (
                    weight
                )
        return found

    def train(self, config):
        """Return each step's loss and gradient norm, for a config that takes its one source in order."""
        [source], train = config.data.train, config.train
        rows, root = json.loads(Path(source.path).read_text()), source.media_root or Path(source.path).parent
        groups = []
        for part, weights in self.parts().items():
            for name, weight in weights.items():
                weight.requires_grad_(weight.requires_grad and getattr(train.lr, part) is not None)
                decays = weight.ndim > 1 and "norm" not in name
                if weight.requires_grad:
                    groups.append(
                        {"params": [weight], "lr": getattr(train.lr, part), "weight_decay": decays * train.weight_decay}
                    )
        optimizer, trained = torch.optim.AdamW(groups, eps=train.eps), [group["params"][0] for group in groups]
        results = []
        for step in range(train.steps):
            loss = self.loss(rows[step * train.batch_size :][: train.batch_size], root)
            loss.backward()
            for weight in trained:  # A step of text alone still decays the connector, and moves it by its momentum.
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            results.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, train.clip).item()))
            optimizer.step()
            optimizer.zero_grad()
        return results


def run_the_cards_example(export, base, video, up_to="```"):
    """Run the example for transformers on an export's model card, and return its variables."""
    code = (export / "README.md").read_text().split("```python")[2].partition(up_to)[0].replace("=256", "=2")
    for name, path in {"path/to/model": export, "path/to/base": base, "video.mp4": video, "sound.wav": video}.items():
        code = code.replace(name, str(path))
    exec(code, names := {})
    return names
