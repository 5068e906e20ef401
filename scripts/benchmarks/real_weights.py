"""Try a released model with its real weights: compare its answer with transformers', and teach it something new.

Give it two to five different videos of at least five seconds. Each gets a made-up name, which LoRA learns from clips
of its first half. Clips of the second half are held out. With three videos it takes about ten minutes on two cores.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import load_video

import vidllm

NAMES = ["Zorblat", "Quimpey", "Vexnod", "Drossly", "Umkaro"]
QUESTION, NAME_QUESTION = "Describe this video.", "What is this video called?"


@torch.no_grad()
def transformers_answer(model_name: str, video: Path) -> str:
    processor = AutoProcessor.from_pretrained(model_name)
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)
    sampler = partial(processor.video_processor.sample_frames, fps=processor.video_processor.fps)
    frames, metadata = load_video(str(video), backend="pyav", sample_indices_fn=sampler)
    turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    options = {"video_metadata": [metadata], "do_sample_frames": False, "add_special_tokens": False}
    inputs = processor(text=[text], videos=[[frames]], **options, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(answer, skip_special_tokens=True).strip()


def write_clips(videos: list[Path], file: Path, tenths: range) -> dict[str, str]:
    """Write a record for each of these tenths of each video, and return the source."""
    records = []
    for video, name in zip(videos, NAMES, strict=False):
        tenth = vidllm.read_video(video, max_frames=1).duration / 10
        clip = {"video": str(video.absolute()), "question": NAME_QUESTION, "answer": name}
        records += [clip | {"start": number * tenth, "end": (number + 1) * tenth} for number in tenths]
    file.write_text(json.dumps(records))
    return {"path": str(file)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    args = parser.parse_args()
    theirs = transformers_answer(args.model, args.videos[0])
    ours = vidllm.load(args.model, "cpu").chat(args.videos[0], QUESTION, max_new_tokens=40)
    print(f"transformers: {theirs}\nvidllm:       {ours}\nThey are {'equal' if ours == theirs else 'different'}.")

    with tempfile.TemporaryDirectory() as work:
        train = write_clips(args.videos, Path(work, "train.json"), range(5))
        held_out = write_clips(args.videos, Path(work, "eval.json"), range(5, 10))
        config = vidllm.Config(
            output_dir=Path(work, "run"),
            model={"init_from": args.model, "lora": {}},
            data={"train": [train], "eval": [held_out], "workers": 1},
            train={"steps": 40, "batch_size": len(args.videos), "lr": {"llm": 5e-4}, "precision": "fp32"},
            eval={"max_new_tokens": 8},
        )
        before = vidllm.evaluate(args.model, config)
        vidllm.export_model(vidllm.train(config).checkpoint, Path(work, "export"))
        after = vidllm.evaluate(Path(work, "export"), config)
    for title, figures in {"Before": before, "After": after}.items():
        right, total = round(figures["eval_accuracy"] * figures["eval_samples"]), figures["eval_samples"]
        print(
            f"{title} LoRA: {right} of {total} held-out clips are named right, at a loss of {figures['eval_loss']:.3f}."
        )


if __name__ == "__main__":
    main()
