"""An export is its source, changed only by training, and other tools give it what its training did."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import vidllm
from support import ffmpeg, tiny
from support import ranks as ranks_module
from support.data import ROWS, as_lines, source, write_classes
from support.families import FAMILIES, HEARING, ONE_OF_EACH, in_bf16, some
from support.faults import stopping_after
from support.media import example_of, inputs_of, video_at
from support.runs import exhaustive
from support.stock import Stock, decode, run_the_cards_example
from vidllm.cli import inputs
from vidllm.compat.transformers import with_masks_of_generation
from vidllm.data.batching.packing import collate
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.inference.runner import Runner
from vidllm.scoring.tasks import as_trained
from vidllm.types import Message, Sample

QUESTION = "what is it? red or blue?"
SETTINGS = {
    "default": (),
    "init": ("video.num_frames=4",),
    "rate": ("video.fps=0.7", "video.max_frames=6", "video.max_tokens=40"),
    "short": ("data.max_sample_tokens=400",),
}
QUICK = [("qwen3_vl", "rate"), ("smolvlm", "short")]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = write_classes(tmp_path_factory.mktemp("clips"), {"red": 2, "blue": 2})
    return f"data.train=[{{path: {folder}, question: '{QUESTION}'}}]", "train.steps=1"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    tiny.write_video(folder / "three-frames.mp4", 0.6)
    tiny.write_video(folder / "one-frame.mp4", 0.2)
    tiny.write_video(folder / "hour.mp4", 3600, rate=1, height=16, width=32)
    tiny.write_video(plain := folder / "plain.mp4", 8.2, seed=1)
    ffmpeg.run(f"-r 30000/1001 -i {plain} ntsc.mkv", folder)
    ffmpeg.run(f"-i {plain} -vf setsar=64/45 wide-pixels.mp4", folder)
    ffmpeg.run(f"-i {plain} -c copy -metadata:s:v rotate=90 turned.mp4", folder)
    late = "-itsoffset 0.5 -f lavfi -i sine=frequency=300:duration=3 -c:v copy -c:a pcm_s16le"
    ffmpeg.run(f"-i {plain} {late} late-sound.mkv", folder)
    two = "-f lavfi -i sine=200:d=8 -f lavfi -i sine=900:d=8 -map 0 -map 1 -map 2 -c:v copy -c:a pcm_s16le"
    ffmpeg.run(f"-i {plain} {two} -disposition:a:0 0 -disposition:a:1 default second-track.mkv", folder)
    gap = "-f lavfi -i sine=300:d=8:r=16000 -af \"aselect='not(between(t,1,3))'\" -c:v copy -c:a pcm_s16le"
    ffmpeg.run(f"-i {plain} {gap} gap.mkv", folder)
    return folder


def assert_the_card_agrees_with_predict(export, base, videos, out):
    lines = vidllm.predict(export, videos, out, max_new_tokens=2)
    assistant = vidllm.load(export, "cpu")
    assert len(lines) == len([*videos.iterdir()])
    for line in lines:
        card = run_the_cards_example(export, base, videos / line["id"])
        media = video_at(videos / line["id"])._replace(kind="sound" if line["id"].endswith(".wav") else "video")
        prompt = Sample(0, "", "", (Message("user", f"<video>\n{QUESTION}"),), (media,))
        batch = collate([example_of(assistant.loaded.processor, as_trained(prompt, assistant.tasks))])
        batch = replace(batch, logit_positions=np.array([len(batch.input_ids) - 1]))
        with torch.no_grad():
            ours = assistant.loaded.model.logits(batch, assistant.loaded.features.features(batch.visual_inputs))[0]
            theirs = card["model"](
                **with_masks_of_generation(card["model"], card["inputs"]), **card.get("options", {})
            ).logits[0, -1, : len(ours)]
        assert card["inputs"]["input_ids"].shape[1] == len(batch.input_ids), line["id"]
        torch.testing.assert_close(theirs, ours, rtol=0, atol=2e-4, msg=lambda text, line=line: f"{line}: {text}")
        assert card["answer"] == line["prediction"]


@ffmpeg.needed
@pytest.mark.parametrize(
    ("name", "settings"),
    [*QUICK, *exhaustive(*((name, own) for name in FAMILIES for own in SETTINGS if (name, own) not in QUICK))],
)
def test_the_cards_example_gives_predicts_answers(train, released, model, clips, videos, tmp_path, name, settings):
    train(1, config := released(name, "model.lora={rank: 2}", *clips, *SETTINGS[settings]))
    vidllm.export_model(config.output_dir, tmp_path / "out")
    assert_the_card_agrees_with_predict(tmp_path / "out", model(name), videos, tmp_path / "answers.jsonl")
    checkpoints = vidllm.predict(config.output_dir, videos, tmp_path / "run.jsonl", max_new_tokens=2)
    exports = vidllm.predict(tmp_path / "out", videos, tmp_path / "answers.jsonl", max_new_tokens=2)
    for before, after in zip(checkpoints, exports, strict=True):
        assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-4)


@pytest.mark.parametrize("name", some("gemma4", among=HEARING))
def test_a_model_that_learnt_classes_of_sound_knows_its_task(train, released, model, tmp_path, name):
    for seed, path in enumerate(["old/red/0", "old/red/1", "old/blue/0", "old/blue/1", "new/0", "new/1"]):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_sound(tmp_path / f"{path}.wav", tiny.tune(33 if path == "new/1" else 1.5, seed))
    sounds = f"data.train=[{{path: {tmp_path / 'old'}, question: '{QUESTION}'}}]"
    train(1, config := released(name, sounds, "train.steps=1", "model.lora={rank: 2}"))
    vidllm.export_model(config.output_dir, tmp_path / "out")
    assert_the_card_agrees_with_predict(tmp_path / "out", model(name), tmp_path / "new", tmp_path / "answers.jsonl")


@pytest.mark.parametrize("name", some("qwen2_5_vl"))
def test_a_task_is_served_with_its_sources_own_settings(train, released, model, clips, data, tmp_path, name):
    settings = *clips, "data.train.0.video={num_frames: 2}", "model.lora={rank: 2}"
    train(1, config := released(name, *settings))
    vidllm.export_model(config.output_dir, tmp_path / "out")
    (tmp_path / "new").mkdir()
    shutil.copy(data / "9s.mp4", tmp_path / "new")
    assert_the_card_agrees_with_predict(tmp_path / "out", model(name), tmp_path / "new", tmp_path / "answers.jsonl")
    with mock.patch.object(LocalReader, "decode", autospec=True, side_effect=LocalReader.decode) as decoding:
        assistant = vidllm.load(tmp_path / "out", "cpu")
        assistant.chat_batch([data / "9s.mp4"] * 2, [QUESTION, "and then?"], 1)
        assistant.chat(data / "9s.mp4", QUESTION, 1)
    trained, other, *_, in_chat = filter(None, (call.args[2].num_frames for call in decoding.call_args_list))
    assert trained == in_chat == 2 < other


def test_a_served_model_gets_the_frames_and_the_prompt_of_each_trained_record(ranks, configure, data, tmp_path):
    rows = [{"video": "9s.mp4", "question": "why?\n<video>", "answer": "red", "rate": rate} for rate in (0.3, 2, 2)]
    (tmp_path / "a.jsonl").write_text(as_lines(rows))
    source = {"path": str(tmp_path / "a.jsonl"), "media_root": str(data), "fields": {"fps": "rate"}}

    def served(**keys):
        with mock.patch.object(Runner, "answers", autospec=True, side_effect=Runner.answers) as answering:
            vidllm.predict(config.output_dir, source | keys, tmp_path / "out.jsonl", max_new_tokens=1)
            vidllm.load(config.output_dir).chat(data / "9s.mp4", "why?", 1)
        (tmp_path / "out.jsonl").unlink()
        return [one.prompt.input_ids.tolist() for call in answering.call_args_list for one in call.args[0]._questions]

    for video, limit in [({"max_frames": 6}, 4096), ({"max_frames": 16}, 120)]:
        listed = json.dumps([source | {"video": video}])
        config = configure(f"data.train={listed}", f"data.max_sample_tokens={limit}", "train.steps=1")
        assert "have different video settings" in ranks(1).run(ranks_module.train, config)[0]
        processor = inputs.preparer(config).processor
        trained = [example_of(processor, sample.as_prompt()) for sample in Dataset(config.data.train, 0, "data.train")]
        assert trained[0].num_frames < trained[1].num_frames < 16
        expected = [example.input_ids.tolist() for example in [*trained, trained[1]]]
        assert served() == served(video=video) == expected


@ffmpeg.needed
@pytest.mark.parametrize(
    ("tower", "setting"), [("siglip", "timestamps=true"), ("clip", "fps=1"), *exhaustive(("siglip", "num_frames=3"))]
)
@pytest.mark.one_case
def test_so_does_that_of_a_composed_model(train, configure, model, clips, videos, tmp_path, tower, setting):
    train(1, config := configure(*clips, f"model.tower={model(tower)}", f"video.{setting}"))
    assert vidllm.export_model(config.output_dir, tmp_path / "out") == "onevision"
    assert_the_card_agrees_with_predict(tmp_path / "out", None, videos, tmp_path / "answers.jsonl")


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_the_processor_alone_takes_the_trained_frames_from_a_file(train, released, clips, data, tmp_path, name):
    train(1, config := released(name, *clips, *SETTINGS["init"]))
    vidllm.export_model(config.output_dir, tmp_path / "out")
    frames, metadata = decode(data / "9s.mp4")
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "out").video_processor
    found = processor(videos=[frames], video_metadata=[metadata], return_metadata=True)["video_metadata"][0]
    [trained] = inputs_of(vidllm.load(config.output_dir, "cpu").loaded.processor, video_at(data / "9s.mp4"))
    assert len(trained.plan.times) == 4 and found.timestamps == pytest.approx(trained.plan.times)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("name", some(*ONE_OF_EACH))
def test_an_export_has_its_sources_tensors_and_suits_servers(train, released, model, clips, data, tmp_path, name):
    original = shutil.copytree(model(name), tmp_path / "original")
    barely = "train.lr={connector: 1e-5, llm: 1e-5, tower: 1e-5}"
    train(1, config := released(name, f"model.init_from={original}", *clips, *SETTINGS["init"], barely))
    shutil.rmtree(original)
    vidllm.export_model(config.output_dir, out := tmp_path / "out")
    before, after = tensors_in(type(out)(model(name))), tensors_in(out)
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4)
    kept = {key for key in before if re.search(r"^(mtp|talker|code2wav)\.|audio_tower\.(?!proj)|put_m(in|ax)$", key)}
    assert sum(not torch.equal(after[key], before[key]) for key in before) > (len(before) - len(kept)) / 2
    assert all(torch.equal(after[key], before[key]) for key in kept)
    assert (out / "spk_dict.pt").exists() == (name == "qwen2_5_omni")

    settings = tf.GenerationConfig.from_pretrained(out)
    assert not settings.do_sample and settings.to_diff_dict().keys().isdisjoint({"temperature", "repetition_penalty"})
    assert not [file.name for file in out.iterdir() if str(tmp_path.parent).encode() in file.read_bytes()]
    if name.startswith("qwen") and name not in HEARING:
        assert_servers_get_the_trained_frames(out, data / "9s.mp4", samples_itself=name.startswith("qwen3"))


def assert_servers_get_the_trained_frames(export, video, samples_itself):
    """vLLM and SGLang sample a video, and pass the frames on. For Qwen2 they do not say that they have."""
    card = (export / "README.md").read_text()
    vllm, sglang = (shlex.split(block.partition("```")[0]) for block in card.split("```sh\n")[1:])
    rule = json.loads(vllm[vllm.index("--media-io-kwargs") + 1])["video"]
    assert json.loads(sglang[sglang.index("--mm-process-config") + 1])["video"]["nframes"] == 4
    frames, metadata = decode(video)
    count = min(max(int(metadata.duration * rule["fps"]), rule["min_frames"]), rule["max_frames"], len(frames))
    [trained] = inputs_of(vidllm.load(export, "cpu").loaded.processor, video_at(video))
    assert count == len(trained.plan.times) == 4
    metadata.frames_indices = indices = np.round(np.array(trained.plan.times) * metadata.fps).astype(int).tolist()
    processor = tf.AutoProcessor.from_pretrained(export)
    calls = [{"video_metadata": [metadata], "do_sample_frames": False}]
    for call in calls if samples_itself else [{}, {"video_metadata": [metadata]}]:
        grid = processor(text=["<|vision_start|><|video_pad|><|vision_end|>"], videos=[frames[indices]], **call)
        assert np.asarray(grid["video_grid_thw"]).tolist() == [[2, *(side // 4 for side in trained.pixels.shape[1:3])]]


def test_the_default_adapter_is_plain_lora_and_finds_its_base_without_a_path(train, released, model, clips, tmp_path):
    base = shutil.copytree(model("qwen3_vl"), tmp_path / "private/base")
    config = released(
        "qwen3_vl", f"model={{init_from: {base}, lora: {{rank: 2}}}}", clips[0], "train={steps: 1, batch_size: 2}"
    )
    train(1, config)
    vidllm.export_model(config.output_dir, out := tmp_path / "adapter", adapter=True)
    assert json.loads((out / "adapter_config.json").read_text())["modules_to_save"] is None
    assert all(".lora_" in name for name in tensors_in(out))
    assert "--enable-lora" in (out / "README.md").read_text()
    assert not [file.name for file in out.iterdir() if b"private" in file.read_bytes()]
    answer = vidllm.load(config.output_dir, "cpu").chat(None, "why?", 3)
    assert vidllm.load(out, "cpu").chat(None, "why?", 3) == answer
    shutil.move(base, tmp_path / "base")
    assert vidllm.load(out, "cpu").chat(None, "why?", 3) == answer


@pytest.mark.parametrize(("rate", "dtype"), [(2e-5, torch.float32), (3e-2, torch.bfloat16)])
@pytest.mark.one_case
def test_a_merge_keeps_updates_that_bf16_would_round_away(train, released, model, data, tmp_path, rate, dtype):
    base = in_bf16(model("qwen3_vl"), tmp_path / "base")
    settings = f"model={{init_from: {base}, lora: {{rank: 2}}}}", "train.precision=bf16", f"train.lr={{llm: {rate}}}"
    train(1, config := released("qwen3_vl", *settings, "train.weight_decay=0"))
    vidllm.export_model(config.output_dir, tmp_path / "out")
    assert tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "out").dtype == dtype
    in_fp32 = released("qwen3_vl", source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0")
    trained = vidllm.evaluate(config.output_dir, in_fp32)["eval_loss"]
    with torch.no_grad():
        untrained, merged = (Stock(folder).loss(ROWS, data).item() for folder in (base, tmp_path / "out"))
    assert untrained - merged == pytest.approx(untrained - trained, rel=0.02)


@pytest.mark.exhaustive
def test_a_later_stage_inherits_its_frames_and_outlives_its_start(train, released, data, tmp_path):
    limits = "video.num_frames=4", "video.max_tokens=16"
    first = released("qwen3_vl", *limits, "checkpoint={every: 1, keep: 1}", "train.lr.tower=1e-3")
    [earlier] = train(1, first, partial(stopping_after, 1))
    second = released("qwen3_vl", f"model={{init_from: {first.output_dir}, lora: {{rank: 2}}}}", "train.steps=2")
    [later] = train(1, second, partial(stopping_after, 1))
    assert (later["frames"], later["visual_tokens"]) == (earlier["frames"], earlier["visual_tokens"]) == (4, 12)
    train(1, first)
    assert not (first.output_dir / "checkpoint-1").exists()
    assert len(train(1, second)) == 2
    shutil.rmtree(first.output_dir)
    for _ in range(2):
        start = f"model={{init_from: {second.output_dir}}}"
        train(1, following := released("qwen3_vl", start, "train.steps=1"))
        shutil.rmtree(second.output_dir)
        second = following
    vidllm.export_model(second.output_dir, tmp_path / "out")
    assert (
        len(inputs_of(vidllm.load(tmp_path / "out", "cpu").loaded.processor, video_at(data / "9s.mp4"))[0].plan.times)
        == 4
    )


@pytest.mark.parametrize(
    ("file", "old", "new"), [("config.json", "100.0", "200.0"), ("chat_template.jinja", "m.role", "m.role | upper")]
)
def test_a_base_whose_settings_have_changed_is_refused(train, released, model, tmp_path, file, old, new):
    base = shutil.copytree(model("qwen3_vl"), tmp_path / "base")
    config = released("qwen3_vl", f"model={{init_from: {base}, lora: {{rank: 2}}}}")
    train(1, config, partial(stopping_after, 1))
    (base / file).write_text((base / file).read_text().replace(old, new))
    for command in (partial(train, 1, config), partial(vidllm.load, config.output_dir)):
        with pytest.raises(vidllm.VidllmError, match="changed"):
            command()


def test_a_run_finds_a_base_that_has_moved_with_it(train, released, model, tmp_path):
    base = shutil.copytree(model("qwen3_vl"), tmp_path / "project/models/base")
    settings = f"model={{init_from: {base}, lora: {{rank: 2}}}}", f"output_dir={tmp_path / 'project/runs/a'}"
    train(1, config := released("qwen3_vl", *settings, "train.steps=1"))
    answer = vidllm.load(config.output_dir, "cpu").chat(None, "why?", 3)
    (tmp_path / "project").rename(tmp_path / "renamed")
    assert vidllm.load(tmp_path / "renamed/runs/a", "cpu").chat(None, "why?", 3) == answer


def test_the_trained_question_gets_its_system_prompt_everywhere(train, released, data, tmp_path):
    rows = [{"video": f"{n}s.mp4", "system": "a ball", "question": "why?", "answer": "red"} for n in (1, 3)]
    train(1, config := released("qwen3_vl", source(tmp_path, rows, data), "train.steps=1"))
    vidllm.export_model(config.output_dir, out := tmp_path / "out")
    chat = partial(vidllm.load(out, "cpu").chat, data / "5s.mp4", "why?")
    assert chat(8) == chat(8, system="a ball") != chat(8, system="two")
    assert run_the_cards_example(out, None, data / "5s.mp4")["answer"] == chat(2)
