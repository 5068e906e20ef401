"""Training in plain torch and stock transformers: one sample at a time, one process, no packing and no chunks.

It takes from vidllm only new modules' starting weights, and the forward pass of LLaMA-VID's connector and of plug-ins.
"""

import json
import math
import re
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image

from support import tiny
from support.experts import inject_peft
from vidllm.types import FrameGroup


def sample_frames(path, fps, max_frames, clip=1):
    """Decode everything, then apply the frame rule to a video of constant rate. Return pictures and times."""
    if Path(path).suffix == ".png":
        return [Image.open(path).convert("RGB")] * clip, None
    with av.open(str(path)) as video:
        rate = video.streams.video[0].average_rate
        frames = [frame.to_image(interpolation="BICUBIC") for frame in video.decode(video=0)]
    duration = len(frames) / rate
    if clip == 1:
        count = min(max(round(duration * fps), 1), max_frames)
        moments = [duration * (2 * part + 1) / (2 * count) for part in range(count)]
    else:
        count = min(math.ceil(duration * fps / clip), max_frames // clip)
        centres = [duration * (2 * part + 1) / (2 * count) for part in range(count)]
        starts = [max(min(centre - clip / fps / 2, duration - clip / fps), 0) for centre in centres]
        moments = [start + (index + 0.5) / fps for start in starts for index in range(clip)]
    chosen = [min(math.floor(moment * rate + 1e-9), len(frames) - 1) for moment in moments]
    return [frames[index] for index in chosen], [float(index / rate) for index in chosen]


def stock_tower(name, layer):
    """Return a model, and a function from pictures to its patch features."""
    if name.startswith("open_clip:"):
        import open_clip

        model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{name.partition(':')[2]}")
        blocks = (
            model.visual.transformer.resblocks if hasattr(model.visual, "transformer") else model.visual.trunk.blocks
        )
        seen = []
        blocks[layer].register_forward_hook(lambda _, __, output: seen.append(output))

        def encode(pictures):
            model.eval().encode_image(torch.stack([transform(picture) for picture in pictures]))
            return seen.pop()[:, -25:]

        return model, encode
    model, processor = tf.AutoModel.from_pretrained(name), tf.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = getattr(model, "vision_model", model)

    def encode(pictures):
        states = model(processor(pictures, return_tensors="pt").pixel_values, output_hidden_states=True).hidden_states
        return states[layer] if "siglip" in model.config.model_type else states[layer][:, 1:]

    return model, encode


def pooled(grid, stride):
    """Shrink [frames, width, side, side] as the manual says: not at all, bilinearly by 2, or by averaging cells."""
    side = grid.shape[-1]
    cells = math.ceil(side / stride)
    if stride <= 2:
        return F.interpolate(grid, [cells] * 2, mode="bilinear") if stride == 2 else grid
    spans = [slice(cell * side // cells, math.ceil((cell + 1) * side / cells)) for cell in range(cells)]
    means = [grid[..., rows, columns].mean((-2, -1)) for rows in spans for columns in spans]
    return torch.stack(means, -1).unflatten(-1, (cells, cells))


def resampled(own, clip):
    """Flamingo's resampler on one clip [frames, patches, width], head by head, with the connector's weights."""
    patches = torch.cat(
        [own.project(frame) + position for frame, position in zip(clip, own.frame_positions, strict=True)]
    )
    latents = own.latents
    for block in own.blocks:
        normed = block.norm_latents(latents)
        context = torch.cat([block.norm_patches(patches), normed])
        weights = block.query.weight.split(64), *(half.split(64) for half in block.key_value.weight.chunk(2))
        heads = [
            (normed @ q.T @ (context @ k.T).T / 8).softmax(-1) @ context @ v.T for q, k, v in zip(*weights, strict=True)
        ]
        latents = latents + block.output(torch.cat(heads, -1))
        latents = latents + block.mlp(latents)
    return own.out(latents)


class Reference:
    def __init__(self, config):
        from vidllm.families.building import new_connectors, weights_of_connectors
        from vidllm.families.loading import family_of
        from vidllm.families.spec import resolve_model_spec

        self.config = config
        self.tower, self.encode = stock_tower(config.model.tower, config.model.tower_layer)
        self.tower.requires_grad_(config.train.lr.tower is not None)
        self.tokenizer = tf.AutoTokenizer.from_pretrained(config.model.llm)
        self.llm = tf.AutoModelForCausalLM.from_pretrained(config.model.llm, attn_implementation="eager")
        self.llm.requires_grad_(config.train.lr.llm is not None)
        if lora := config.model.lora:
            inject_peft(self.llm, lora, lora.targets or r".*(attn|mlp)\.[a-z]+_proj", config.seed)
        family = family_of(resolve_model_spec(config.model, True))
        self.connector = new_connectors(family)
        self.connector.load_state_dict(weights_of_connectors(family, config.seed))
        if config.train.lr.connector is None:
            self.connector.requires_grad_(False)

    def heard(self, path):
        """Return the embeddings of a file's sound, by Whisper's own extractor and class, a window at a time."""
        name = self.config.model.audio_tower
        if not name or path.suffix == ".png" or (samples := tiny.read_sound(path)) is None:
            return []
        if self.config.video.sound is False and path.suffix != ".wav":
            return []
        extractor, encoder = tf.AutoFeatureExtractor.from_pretrained(name), tf.AutoModel.from_pretrained(name).encoder
        windows = np.split(samples, range(extractor.n_samples, len(samples), extractor.n_samples))
        with torch.no_grad():
            spectra = extractor(windows, sampling_rate=16000, return_tensors="pt").input_features
            states = encoder(spectra).last_hidden_state.flatten(0, 1)
        features = torch.stack([five.flatten() for five in states.split(5)])[: math.ceil(len(samples) / 1600)]
        first, _, second = self.connector.sound
        return [second(F.gelu(first(features)))]

    def visual(self, path, question):
        """Return the embeddings that replace one tag."""
        kind, video = self.config.model.connector.type, self.config.video
        clip = self.connector.layout.frames_per_group
        pictures, times = sample_frames(path, video.fps, video.max_frames, clip)
        features = self.encode(pictures)
        if kind == "mlp":
            own, side = self.connector, math.isqrt(features.shape[1])
            grid = own.linear_2(F.gelu(own.linear_1(features))).mT.unflatten(2, (side, side))
            units = pooled(grid, self.config.model.connector.stride).flatten(2).mT
            closing = [own.newline[None]]
        elif kind == "perceiver":
            units, closing = [resampled(self.connector, frames) for frames in features.split(clip)], []
        else:
            groups = [FrameGroup(0, tuple(range(clip)), question)]
            units, closing = [self.connector(frames[None], groups)[0] for frames in features.split(clip)], []
        if not (video.timestamps and times):
            return [*units, *closing]
        pieces = []
        for number, unit in enumerate(units):
            first, last = times[number * clip], times[(number + 1) * clip - 1]
            stamp = f"{first:.1f}s:" if clip == 1 else f"{first:.1f}-{last:.1f}s:"
            pieces += ["\n" * (number > 0) + stamp, unit, *closing]
        return pieces

    def sequence(self, row, root, prompt_only=False):
        """Write ChatML by hand for a LLaVA row with at most one medium. Return embeddings and labels."""
        medium = row.get("video") or row.get("image") or row.get("audio")
        turns = row["conversations"][: -1 if prompt_only else None]
        pieces = []
        for number, turn in enumerate(turns):
            text = turn["value"]
            if turn["from"] == "gpt":
                pieces += ["<|im_start|>assistant\n", (text + "<|im_end|>",), "\n"]
                continue
            again = self.config.model.connector.type == "llama_vid"
            if medium and not re.search("<video>|<image>|<audio>", text) and (number == 0 or again):
                text = "<video>\n" + text
            before, *after = re.split("<video>|<image>|<audio>", text)
            pieces.append("<|im_start|>user\n" + before)
            if after:
                seen = [] if "audio" in row else self.visual(root / medium, (before + after[0]).strip())
                pieces += [*seen, *self.heard(root / medium), after[0]]
            pieces.append("<|im_end|>\n")
        joined = []
        for piece in pieces + ["<|im_start|>assistant\n"] * prompt_only:
            if joined and isinstance(piece, str) and isinstance(joined[-1], str):
                joined[-1] += piece
            else:
                joined.append(piece)
        embeds, labels = [], []
        for piece in joined:
            if not torch.is_tensor(piece):
                ids = self.tokenizer.encode("".join(piece), add_special_tokens=False)
            embeds.append(piece if torch.is_tensor(piece) else self.llm.get_input_embeddings()(torch.tensor(ids)))
            labels += ids if isinstance(piece, tuple) else [-100] * len(embeds[-1])
        return torch.cat(embeds)[None], torch.tensor(labels)

    def loss(self, rows, root):
        total = count = 0
        for row in rows:
            embeds, labels = self.sequence(row, root)
            total = total + F.cross_entropy(self.llm(inputs_embeds=embeds).logits[0, :-1], labels[1:], reduction="sum")
            count += (labels != -100).sum()
        return total / count

    def router_loss(self, rows, root):
        """The mean of the stock model's own balancing loss for each sample."""
        outputs = [self.llm(inputs_embeds=self.sequence(row, root)[0], output_router_logits=True) for row in rows]
        return sum(output.aux_loss for output in outputs) / len(rows)

    @torch.no_grad()
    def answer(self, row, root, limit):
        """Greedy decoding with no cache and no batch."""
        embeds, ids = self.sequence(row, root, prompt_only=True)[0], []
        while len(ids) < limit:
            token = self.llm(inputs_embeds=embeds).logits[0, -1].argmax()
            if token == self.tokenizer.eos_token_id:
                break
            ids.append(int(token))
            embeds = torch.cat([embeds, self.llm.get_input_embeddings()(token)[None, None]], dim=1)
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def train(self):
        """Return the loss and gradient norm of each update, for unshuffled data."""
        train, path = self.config.train, Path(self.config.data.train[0].path)
        rows = json.loads(path.read_text())
        groups = [
            {"params": [p], "lr": rate, "weight_decay": train.weight_decay if p.ndim > 1 else 0}
            for module, rate in [
                (self.connector, train.lr.connector),
                (self.llm, train.lr.llm),
                (self.tower, train.lr.tower),
            ]
            for p in module.parameters()
            if p.requires_grad
        ]
        optimizer = torch.optim.AdamW(groups, betas=train.betas, eps=train.eps)
        name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
        scheduler = tf.get_scheduler(name, optimizer, int(train.warmup), train.steps)
        history = []
        for step in range(train.steps):
            batch = [rows[(step * train.batch_size + index) % len(rows)] for index in range(train.batch_size)]
            root = Path(self.config.data.train[0].media_root or path.parent)
            loss = self.loss(batch, root)
            parameters = [group["params"][0] for group in groups]
            for parameter in parameters:  # An unused weight has a gradient of zero, so momentum still moves it.
                parameter.grad = torch.zeros_like(parameter)
            if loss.requires_grad:
                (
                    loss + (train.router_aux_loss * self.router_loss(batch, root) if train.router_aux_loss else 0)
                ).backward()
            history.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, train.clip or math.inf).item()))
            optimizer.step()
            scheduler.step()
        return history


def stock_loss(folder, rows, root, vocabulary):
    """The mean loss by stock transformers alone, from whole decoded frames, on the LLM's original vocabulary."""
    model, processor = tf.AutoModelForImageTextToText.from_pretrained(folder), tf.AutoProcessor.from_pretrained(folder)
    return stock_losses(model, processor, rows, root, vocabulary).mean().item()


def stock_losses(model, processor, rows, root, vocabulary=None):
    losses = []
    for row in rows:
        medium, (question, answer) = row.get("video") or row.get("image"), row["conversations"]
        clips = [np.stack(sample_frames(root / medium, 1, 8)[0])] if medium else None
        content = []
        for piece in filter(None, re.split("(<video>|<image>)", question["value"])):
            content.append(
                {"type": "video"} if piece in ("<video>", "<image>") else {"type": "text", "text": piece.lstrip("\n")}
            )
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=f"{prompt}{answer['value']}<|im_end|>", videos=clips, return_tensors="pt")
        count = len(processor.tokenizer.encode(f"{answer['value']}<|im_end|>"))
        logits = model(**inputs).logits[0, -count - 1 : -1, :vocabulary]
        losses.append(F.cross_entropy(logits, inputs.input_ids[0, -count:], reduction="none"))
    return torch.cat(losses)
