"""Video towers by transformers alone."""

import torch
import transformers as tf


def stock_clips(folder, frames, window, model=None):
    """Return [pairs, patches, width] of the last state but one, for frames that have the tower's size."""
    model = model or tf.AutoModel.from_pretrained(folder)
    is_vjepa = model.config.model_type == "vjepa2"
    processor = (tf.AutoVideoProcessor if is_vjepa else tf.AutoImageProcessor).from_pretrained(folder)
    pixels = (torch.as_tensor(frames) / 255 - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
    rows = []
    for clip in pixels.permute(0, 3, 1, 2).split(window):
        pairs = -(-len(clip) // 2)
        whole = torch.cat([clip, *[clip[-1:]] * ((2 * pairs if is_vjepa else window) - len(clip))])[None]
        options = {"skip_predictor": True} if is_vjepa else {}
        states = model(whole, output_hidden_states=True, **options).hidden_states[-2][0]
        rows.append(states.unflatten(0, (whole.shape[1] // 2, -1))[:pairs])
    return torch.cat(rows)
