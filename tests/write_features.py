"""Write tests/formats/format-N-features.zip: a stopped run of each feature, with its user's config and its losses.

Run it once for each new format. The archives that are there stand for what users have, and never change.
"""

import json
import shutil
from functools import partial

import av
from PIL import Image

import conftest  # noqa: F401  It sets the environment.
import vidllm
from support import ranks, tiny
from support.data import HEARD_ROWS, ROWS, llava_row, write_classes, write_data
from support.families import make_released
from support.faults import stopping_after
from support.formats import write_archive
from support.questions import PAIRS, QUESTIONS
from support.runs import read_lines
from support.templates import MAY_THINK
from vidllm.artifacts.manifest import FORMAT
from vidllm.cli.pack import pack
from vidllm.config.loading import load_config
from vidllm.export.exporter import export_model

BASE = """
data: {workers: 1}
train: {steps: 4, batch_size: 3, precision: fp32, warmup: 1, eps: 1e-5}
eval: {max_new_tokens: 2, before_training: false}
log: {tensorboard: false}
"""
COMPOSED = "llm: ROOT/llama, tower: ROOT/clip-vision, tower_layer: 1"
RATES = "lr: {connector: 1e-2, llm: 3e-3}"
# Each leaves to its default whatever it can, since a later default must not change a run.
RUNS = {
    "dpo": f"""
model: {{{COMPOSED}, lora: {{rank: 2}}}}
data: {{train: [{{path: ROOT/data/pairs.json}}], questions_per_video: 2}}
train: {{objective: {{type: dpo, sft_weight: 0.5}}, batch_size: 2, {RATES}}}""",
    "qlora": f"""
model: {{{COMPOSED}, lora: {{rank: 2}}, quantize: nf4}}
data: {{train: [{{path: ROOT/data/train.json}}]}}
train: {{{RATES}}}""",
    "anyres": f"""
model: {{{COMPOSED}, anyres: true}}
data: {{train: [{{path: ROOT/data/train.json}}]}}
train: {{{RATES}}}""",
    "questions": """
model: {init_from: ROOT/qwen2_5_vl, lora: {rank: 2}}
video: {fps: 1, max_frames: 4}
data: {train: [{path: ROOT/data/questions.json}], questions_per_video: 3}""",
    "clips": """
model: {init_from: ROOT/smolvlm, lora: {rank: 2}}
video: {num_frames: 3}
data: {train: [{path: ROOT/classes}], holdout: 0.3}
eval: {every: 1, best: loss}""",
    "packed": """
model: {init_from: ROOT/qwen3_5, lora: {rank: 2}}
video: {num_frames: 4, max_tokens: 48}
data: {train: [{path: ROOT/shards}], holdout: 0.3}""",
    "unusual": """
model: {init_from: ROOT/qwen3_5, lora: {rank: 2}, chat_template: ROOT/data/thinking.jinja}
data: {train: [{path: ROOT/data/unusual.json}], max_sample_tokens: 200, max_skipped: 1}
train: {batch_size: 7}""",
    "mixed": """
model: {init_from: ROOT/qwen2_5_vl, lora: {rank: 2}}
data: {train: [{path: ROOT/classes, video: {num_frames: 2}}, {path: ROOT/data/train.json, video: {fps: 0.5}}]}""",
    "grpo": """
model: {init_from: ROOT/qwen2_5_vl, lora: {rank: 2}}
data: {train: [{path: ROOT/data/train.json}]}
train: {objective: {type: grpo, rewards: {rouge_l: 1}, max_new_tokens: 8, beta: 0.1, updates: 2}, lr: {llm: 1e-2}}""",
    "distill": """
model: {init_from: ROOT/qwen2_5_vl, lora: {rank: 2}}
data: {train: [{path: ROOT/data/train.json}]}
train: {objective: {type: distill, teacher: ROOT/qwen2_5_vl, teacher_video: {num_frames: 2}, max_new_tokens: 4}}""",
    "hearing": f"""
model: {{{COMPOSED}, audio_tower: ROOT/whisper, lora: {{rank: 2}}}}
data: {{train: [{{path: ROOT/heard-shards}}, {{path: ROOT/data/heard.json}}]}}
train: {{{RATES}}}""",
    "omni": """
model: {init_from: ROOT/qwen3_omni_moe, lora: {rank: 2}}
data: {train: [{path: ROOT/data/heard.json}]}""",
    "gemma": """
model: {init_from: ROOT/gemma4}
data: {train: [{path: ROOT/data/heard.json}]}
train: {lr: {connector: 1e-3, llm: 1e-3, tower: 1e-3}}""",
    "towers": f"""
model: {{llm: ROOT/llama, tower: [ROOT/clip-vision, ROOT/vjepa2], lora: {{rank: 2}}}}
video: {{augment: {{crop: 0.6, flip: true, colour: 0.3, time: true}}}}
data: {{train: [{{path: ROOT/classes, balance: true}}], holdout: {{folds: 3, fold: 2}}}}
train: {{{RATES}}}""",
    "later": """
model: {init_from: ROOT/questions/checkpoint-2}
data: {train: [{path: ROOT/data/train.json}]}""",
}
EXPORTS = {"qlora-merged": ("qlora", False), "anyres-merged": ("anyres", False), "clips-merged": ("clips", False)}
EXPORTS |= {"hearing-merged": ("hearing", False), "omni-adapter": ("omni", True)}
WITH_TRACK = llava_row("track", "5s.mp4", "<video><audio>why?", "red") | {"audio": "tune.wav", "end": 2}
UNUSUAL = [
    ROWS[6],
    llava_row("frames", "frames", "<video>\nwhat moves?", "a ball"),
    llava_row("blank", "", "why?", "it is") | {"video": ""},
    llava_row("cut", "5s.mp4", "<video>\nwhy?", "a ball is a ball. " * 60),
    llava_row("wide", "wide.mp4", "<video>\nwhy?", "red"),
    llava_row("thought", "1s.mp4", "why?", "<think>it is</think>red", "and then?", "blue"),
    llava_row("placeholder", "1s.mp4", "<|video_pad|>why?", "<bbox>") | {"objects": {"bbox": [[1, 2, 3, 4]]}},
]


def write_inputs(root):
    for name in ("llama", "clip-vision", "vjepa2", "whisper"):
        tiny.make_model(name, root / name)
    for name in ("qwen2_5_vl", "qwen3_5", "smolvlm", "qwen3_omni_moe", "gemma4"):
        make_released(name, root / name)
    data = write_data(root / "data")
    for name, rows in {
        "pairs": PAIRS,
        "questions": QUESTIONS,
        "unusual": UNUSUAL,
        "heard": [*HEARD_ROWS, WITH_TRACK],
    }.items():
        (data / f"{name}.json").write_text(json.dumps(rows))
    (data / "thinking.jinja").write_text(MAY_THINK)
    (data / "frames").mkdir()
    for number, picture in enumerate(tiny.pictures(5)):
        Image.fromarray(picture).save(data / f"frames/{number}.png")
    with av.open(str(data / "wide.mp4"), "w") as video:
        stream = video.add_stream("libx264", rate=5, width=64, height=48, pix_fmt="yuv420p")
        stream.codec_context.sample_aspect_ratio = 2
        for picture in tiny.pictures(10):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        video.mux(stream.encode())
    clips = write_classes(root / "classes", {"red": 5, "blue": 5})
    shutil.copy(clips / "red/0.mp4", clips / "red/copy.mp4")
    shutil.copy(data / "still.png", clips / "red/still.png")
    shutil.copy(data / "3s.mp4", clips / "blue/old.vob")


def write(root, scratch, group):
    def train(config, patch=None):
        group.run(ranks.train, config, patch)
        return [(row["loss"], row["grad_norm"]) for row in read_lines(config.output_dir / "metrics.jsonl")]

    write_inputs(root)
    (root / "base.yaml").write_text(BASE)
    for name, settings in RUNS.items():
        text = f"base: base.yaml\noutput_dir: ROOT/{name}{settings}\n"
        (root / f"{name}.yaml").write_text(text.replace("ROOT", str(root)))
    unpacked = f"data={{train: [{{path: {root / 'data/questions.json'}}}]}}"
    pack(load_config(root / "packed.yaml", [unpacked]), root / "shards", frames=True, shard_size=5)
    unpacked = f"data={{train: [{{path: {root / 'data/heard.json'}}}]}}"
    pack(load_config(root / "hearing.yaml", [unpacked]), root / "heard-shards", frames=True, shard_size=5)
    losses = {}
    for name in RUNS:
        losses[name] = train(load_config(root / f"{name}.yaml", [f"output_dir={scratch / name}"]))
        train(load_config(root / f"{name}.yaml"), partial(stopping_after, 2))
        shutil.rmtree(root / name / "ranks")
    tiny.write_video(root / "data/new.mp4", 7, seed=77, sound=True)
    (root / "data/new.json").write_text(json.dumps([llava_row("new", "new.mp4", "why?", "red")]))
    (root / "new.yaml").write_text(f"base: base.yaml\ndata: {{eval: [{{path: {root / 'data/new.json'}}}]}}\n")
    for name, (run, adapter) in EXPORTS.items():
        export_model(root / run, root / name, adapter)
        losses[name] = vidllm.evaluate(root / name, root / "new.yaml")["eval_loss"]
    (root / "about.json").write_text(json.dumps({"root": str(root), "losses": losses}))


if __name__ == "__main__":
    write_archive(f"format-{FORMAT}-features", write, 1)
