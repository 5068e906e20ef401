"""Splitting each sample over several ranks changes no loss, gradient or answer."""

import contextlib
import functools
import json
import math
from unittest import mock

import pytest
import torch

import vidllm
from support import tiny
from support.data import ROWS, llava_row, source
from support.families import FAMILIES, some
from support.faults import stopping_after
from support.questions import DPO, PAIRS, QUESTIONS, SEPARATE, SHARED, plain_dpo
from support.reference import Reference
from support.runs import LORA, OFFLOAD, RUN, assert_same_run, exhaustive, read_lines
from support.stock import Stock
from vidllm.cli.pack import pack
from vidllm.data.media.planning import Correction, Timeline
from vidllm.data.media.reader import LocalReader
from vidllm.distributed import collectives
from vidllm.errors import BadSample, VidllmError
from vidllm.model.activations.policy import ActivationMemoryEstimator
from vidllm.model.video_llm import VideoLLM

pytestmark = pytest.mark.nccl

TWO, THREE = "train.sequence_parallel=2", "train.sequence_parallel=3"
TOWER = "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}"
COUNTS = "samples", "records", "skipped", "frames", "tokens", "visual_tokens", "labelled_tokens"


@pytest.mark.parametrize(
    ("count", "split", "settings"),
    [
        pytest.param(2, 2, ("train.batch_size=5",), marks=pytest.mark.smoke),
        (3, 3, (*OFFLOAD, LORA, "train.offload_activations=true", "train.tile_tokens=7", "video.timestamps=true")),
        (4, 2, (TOWER, "train.batch_size=3", "train.max_tokens=40")),
        (2, 2, ("train.kernels=plain", "train.recompute=true", "zero.stage=1")),
        (3, 3, ("model.connector={type: perceiver, clip_frames: 2}", TOWER)),
        *exhaustive((4, 4, ("zero.stage=2",)), (2, 2, ("model.connector={type: llama_vid, bert: BERT, queries: 3}",))),
    ],
)
@pytest.mark.one_case
def test_steps_equal_those_of_plain_torch(train, configure, plain, model, count, split, settings):
    settings = [own.replace("BERT", model("bert")) for own in settings]
    assert_same_run(train(count, configure(*settings, f"train.sequence_parallel={split}")), plain(*settings))


@pytest.mark.parametrize(
    "name", some("qwen3_vl", among=[name for name in FAMILIES if not name.startswith(("qwen3_5", "minicpm"))])
)
def test_every_family_trains_and_evaluates_as_its_stock_class(train, released, model, data, tmp_path, name):
    rows = [ROWS[0], ROWS[1], ROWS[4], ROWS[5], ROWS[6]]
    settings = source(tmp_path, rows, data, "eval"), "eval.max_new_tokens=4", "train.steps=2", "train.batch_size=4"
    config, stock = released(name, *settings, TOWER, THREE, "train.recompute=true"), Stock(model(name))
    assert_same_run(metrics := train(3, config), stock.train(config))
    with torch.no_grad():
        assert metrics[-1]["eval_loss"] == pytest.approx(stock.loss(rows, data).item(), rel=1e-3)
    decode = vidllm.load(model(name), "cpu").loaded.processor.chat.decode
    answers = [line["prediction"] for line in read_lines(config.output_dir / "eval/step-2.jsonl")]
    assert answers == [decode(stock.answer(row, data, 4)) for row in rows]


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *exhaustive("qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "internvl", "smolvlm")]
)
@pytest.mark.exhaustive
def test_shared_questions_and_dpo(train, released, model, data, tmp_path, name):
    settings = source(tmp_path, QUESTIONS, data), "train.steps=1"
    expected = Stock(model(name)).train(released(name, *settings, SEPARATE))
    assert_same_run(train(2, released(name, *settings, *SHARED, TWO)), expected)
    config = released(name, source(tmp_path, PAIRS, data), *DPO, "train.steps=2", TWO)
    assert_same_run(train(2, config), plain_dpo(config).train(config))


def evaluated(config):
    return vidllm.evaluate(config.output_dir, config).predictions


@pytest.mark.parametrize(
    ("llm", "more"),
    [("mixtral", ("train.router_aux_loss=0.5",)), *exhaustive(("mistral", ()), ("gemma2", ()))],
)
@pytest.mark.exhaustive
def test_other_llms_train_and_answer_as_without_it(ranks, train, configure, model, data, tmp_path, llm, more):
    settings = f"model.llm={model(llm)}", *more, "train.steps=2", source(tmp_path, ROWS[:7], data, "eval")
    whole, split = (configure(*settings, "eval={max_new_tokens: 5, batch_size: 3}", *own) for own in ([], [TWO]))
    assert_same_run(train(4, split), train(1, whole))
    expected = read_lines(whole.output_dir / "eval/step-2.jsonl")
    for lines in (read_lines(split.output_dir / "eval/step-2.jsonl"), ranks(2).run(evaluated, split)[1]):
        assert lines == [line | {"loss": pytest.approx(line["loss"], rel=1e-3)} for line in expected]


@pytest.mark.parametrize(("heads", "key_heads", "count"), [(2, 1, 3), (9, 3, 2)])
@pytest.mark.exhaustive
def test_any_number_of_heads(train, configure, tmp_path, heads, key_heads, count):
    """With two heads one of three ranks has none. With nine, a rank has three of one key head and one of the next."""
    with mock.patch.dict(tiny.SIZES, hidden_size=36, num_attention_heads=heads, num_key_value_heads=key_heads):
        folder = tiny.make_model("qwen2", tmp_path)
    config = configure(
        f"model.llm={folder}", "train.steps=2", "train.recompute=true", f"train.sequence_parallel={count}"
    )
    assert_same_run(train(count, config), Reference(config).train())


def test_a_rope_that_depends_on_the_length(train, configure):
    rope = "{max_position_embeddings: 40, rope_parameters: {rope_type: dynamic, factor: 4.0}}"
    settings = f"model.llm_config={rope}", "train.batch_size=1", "train.steps=2"
    assert_same_run(train(2, configure(*settings, TWO)), train(1, configure(*settings)))


@contextlib.contextmanager
def watching(folder):
    """Record the frames that this rank decodes, and the tokens and logits of each of its forward passes."""
    read, run, seen = LocalReader.decode, VideoLLM._run_llm, {"times": [], "tokens": [], "logits": []}

    def reading(decoder, media, plan):
        seen["times"] += plan.times
        return read(decoder, media, plan)

    def running(model, batch, embeds, *more, **options):
        seen["tokens"].append(len(embeds.inputs))
        seen["logits"].append(len((outputs := run(model, batch, embeds, *more, **options))[0]))
        return outputs

    with mock.patch.object(LocalReader, "decode", reading), mock.patch.object(VideoLLM, "_run_llm", running):
        yield
    (folder / f"{collectives.rank()}.json").write_text(json.dumps(seen))


def test_each_rank_has_only_its_part_also_from_the_cache(train, configure, data, tmp_path):
    settings = source(tmp_path, ROWS[:1], data), "train.batch_size=1", "train.steps=1"
    [whole] = train(1, configure(*settings))
    for is_cached in (False, True):
        config = configure(*settings, "train.sequence_parallel=4", f"data.cache={tmp_path / 'cache'}")
        [split] = train(4, config, functools.partial(watching, tmp_path))
        assert_same_run([split], [whole])
        assert [split[key] for key in COUNTS] == [whole[key] for key in COUNTS]
        seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
        assert [len(own["times"]) for own in seen] == [0 if is_cached else 2] * 4
        assert split["cached_frames"] + len({time for own in seen for time in own["times"]}) == 8
        for key, total in {"tokens": whole["tokens"], "logits": whole["labelled_tokens"]}.items():
            assert max(own[key][0] for own in seen) <= math.ceil(total / 4) + 1


@contextlib.contextmanager
def on_rank_one(fault):
    """Rank 1 fails on one video, or finds it a second shorter unless it decodes all of it."""
    read = LocalReader.decode

    def faulty(decoder, media, plan):
        if collectives.rank() == 1 and "9s" in media.files[0].name:
            if fault == "drops":
                raise BadSample("it timed out.")
            if plan.num_frames < 8 and not plan.is_counted:
                raise Correction(timeline=Timeline.even(40, 5), media=media)
        return read(decoder, media, plan)

    with mock.patch.object(LocalReader, "decode", faulty):
        yield


def test_what_one_rank_drops_its_whole_group_does(train, configure, data, tmp_path):
    settings = "train.steps=1", "data.max_skipped=1", "eval.max_new_tokens=2"
    config = configure(*settings, "train.batch_size=8", source(tmp_path, ROWS, data, "eval"), TWO)
    [metrics] = train(2, config, functools.partial(on_rank_one, "drops"))
    skipped = read_lines(config.output_dir / "skipped.jsonl")
    assert [(line["id"], line["split"]) for line in skipped] == [("long", own) for own in ("eval", "train", "eval")]
    assert (metrics["skipped"], metrics["eval_samples"]) == (1, 7)
    without = configure(*settings, "train.batch_size=7", source(tmp_path, ROWS[1:], data))
    assert_same_run([metrics], Reference(without).train())


def test_ranks_that_arrive_at_different_frames_decode_the_whole_video(train, configure, plain):
    assert_same_run(train(2, configure(TWO), functools.partial(on_rank_one, "differs")), plain())


@contextlib.contextmanager
def with_little_memory_on_rank_one(log):
    cheapest = ActivationMemoryEstimator.cheapest

    def logged(*arguments):
        with log.open("a") as stream:
            print((policy := cheapest(*arguments)).checkpointed_layers, file=stream)
        return policy

    with (
        mock.patch("vidllm.model.activations.policy.free_memory", lambda _: 0 if collectives.rank() == 1 else math.inf),
        mock.patch.object(ActivationMemoryEstimator, "cheapest", logged),
    ):
        yield


@pytest.mark.exhaustive
def test_the_ranks_of_a_group_agree_on_recomputation(train, configure, plain, tmp_path):
    metrics = train(4, configure(TWO), functools.partial(with_little_memory_on_rank_one, tmp_path / "log"))
    assert_same_run(metrics, plain())
    assert sorted((tmp_path / "log").read_text().split()) == ["0"] * 8 + ["2"] * 8


@pytest.mark.exhaustive
def test_a_run_resumes_with_another_split(train, configure, unbroken):
    first = configure(*RUN, THREE)
    train(3, first, functools.partial(stopping_after, 2))
    train(4, configure(*RUN, TWO, f"output_dir={first.output_dir}"), functools.partial(stopping_after, 4))
    assert_same_run(train(1, configure(*RUN, f"output_dir={first.output_dir}")), unbroken())


@pytest.mark.parametrize("name", [None, "qwen3_vl"])
@pytest.mark.exhaustive
def test_packed_frames_and_a_video_that_must_shrink(train, configure, released, data, tmp_path, name):
    build = functools.partial(released, name) if name else configure
    rows = source(tmp_path, [ROWS[0], llava_row(1, "5s.mp4", "why?", "a")], data)
    settings = rows, "train.steps=1", "data.max_sample_tokens=90"
    expected = train(1, build(*settings))
    pack(build(*settings), tmp_path / "shards", True, 4)
    for more in ([], [f"data.train=[{{path: {tmp_path / 'shards'}}}]"]):
        assert_same_run(train(3, build(*settings, *more, THREE)), expected)


def test_what_cannot_be_split_is_refused_before_any_model_loads(train, configure, released):
    no_loading = functools.partial(mock.patch, "vidllm.training.setup.load_sharded", side_effect=AssertionError)
    with pytest.raises(VidllmError, match="as linear attention does, so their sequences cannot be split"):
        train(2, released("qwen3_5", TWO), no_loading)
    with pytest.raises(VidllmError, match="is 2, which does not divide the number of ranks, 3"):
        train(3, configure(TWO), no_loading)


@contextlib.contextmanager
def measuring_activations(folder):
    """Record what a forward pass leaves for backward: by the allocator on a GPU, and by autograd's tensors on a CPU."""
    forward, saved = VideoLLM.forward, {}

    def keep(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def measured(model, *arguments, **options):
        before = torch.cuda.memory_allocated()
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = forward(model, *arguments, **options)
        held = torch.cuda.memory_allocated() - before if model.device.type == "cuda" else sum(saved.values())
        (folder / str(collectives.rank())).write_text(str(held))
        return output

    with mock.patch.object(VideoLLM, "forward", measured):
        yield


@pytest.mark.exhaustive
def test_each_of_four_ranks_holds_about_a_quarter_of_the_activations(train, configure, model, data, tmp_path):
    long = [llava_row(0, "9s.mp4", "<video>\nwhy?", "a ball " * 50)]
    settings = source(tmp_path, long, data), f"model.llm={model('deep')}", "video={fps: 100, max_frames: 900}"
    held = []
    for count in (1, 4):  # The second step is measured, since the first also allocates the kernels' own memory.
        config = configure(
            *settings,
            "train.steps=2",
            "train.batch_size=1",
            f"train.sequence_parallel={count}",
            "video.connector_frames=900",
        )
        train(count, config, functools.partial(measuring_activations, tmp_path))
        held.append(max(int((tmp_path / str(rank)).read_text()) for rank in range(count)))
    print(f"One rank holds {held[0]:,} bytes, and the fullest of four {held[1]:,}.")
    assert 0.24 < held[1] / held[0] < 0.3
