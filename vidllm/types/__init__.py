"""The values that cross package borders. Data flows one way: Sample -> Example -> MicroBatch."""

from vidllm.types.batches import (
    IGNORE_INDEX,
    AttentionLayout,
    Example,
    FrameGroup,
    MicroBatch,
    ParallelDims,
    SequenceGroup,
    TokenSplit,
    VisualTokenLayout,
)
from vidllm.types.media import (
    SAMPLE_RATE,
    Augmentation,
    FileRef,
    FramePlan,
    ImageTiles,
    Media,
    Normalization,
    Overrides,
    PictureSize,
    Pixels,
    Resize,
    SoundSpan,
    TorchResize,
    VisualInput,
    count_frames,
)
from vidllm.types.samples import ANY_TAG, TAG, Lines, Message, Prediction, Role, Sample, place_media
