"""Faults in audio models."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import ENCODER, copies, hidden, length_mask, output, patch, sides


def sound(samples, rows=1):
    return 0.1 * torch.randn(rows, samples)


@register
def wav2vec2_frame_count_rounded_up():
    """A row's frames are counted by the total stride, ignoring what the kernels trim."""
    settings = ENCODER | {
        "conv_dim": (16, 16, 16),
        "conv_kernel": (10, 3, 3),
        "conv_stride": (5, 2, 2),
        "feat_extract_norm": "layer",
        "do_stable_layer_norm": True,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    }
    reference, candidate, correct = sides("Wav2Vec2Model", settings)

    @patch(candidate, "_get_feature_vector_attention_mask")
    def every_twentieth(self, frames, attention_mask, **kwargs):
        return attention_mask[:, ::20][:, :frames].bool()

    inputs = {"input_values": sound(800), "attention_mask": torch.ones(1, 800, dtype=torch.long)}
    mask = length_mask([800, 500])
    witness = {"input_values": sound(800, 2) * mask, "attention_mask": mask.long()}
    frames = length_mask(reference._get_feat_extract_output_lengths(mask.sum(1)))
    return Case(reference, candidate, correct, inputs, witness, hidden, frames)


class LogSpectrum(nn.Module):
    """A front end like Whisper's, with 20 even bands for its mel filters."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.conv = nn.Conv1d(20, 16, 3, padding=1)

    def floor(self, levels):
        return torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)

    def forward(self, samples):
        power = torch.stft(samples, 400, 160, window=self.window, return_complex=True).abs() ** 2
        bands = power[:, 1:].unflatten(1, (20, 10)).mean(2)
        levels = self.floor(bands.clamp(min=1e-10).log10())
        return functional.gelu(self.conv((levels + 4) / 4))


@register
def log_spectrum_floor_missing():
    """The spectrum is not floored at 80 dB below its peak, which only silence reaches."""
    reference, candidate, correct = copies(LogSpectrum())
    patch(candidate, "floor")(lambda self, levels: levels)
    witness = functional.pad(sound(1600), (0, 1600))
    return Case(reference, candidate, correct, sound(1600), witness, output)


@register
def log_spectrum_peak_over_batch():
    """The floor follows the peak of the whole batch, so a loud clip flattens a quiet one."""
    reference, candidate, correct = copies(LogSpectrum())
    patch(candidate, "floor")(lambda self, levels: torch.maximum(levels, levels.max() - 8))
    witness = sound(1600, 2) * torch.tensor([[3.0], [1e-4]])
    return Case(reference, candidate, correct, sound(1600), witness, output)


@register
def encodec_last_frame_dropped():
    """Strided convolutions do not pad a clip up to a whole number of frames."""
    settings = {
        "hidden_size": 16,
        "num_filters": 4,
        "upsampling_ratios": [5, 4, 2],
        "num_lstm_layers": 1,
        "codebook_size": 16,
    }
    reference, candidate, correct = (model.encoder for model in sides("EncodecModel", settings))
    for module in candidate.modules():
        if hasattr(module, "_get_extra_padding_for_conv1d"):
            patch(module, "_get_extra_padding_for_conv1d")(lambda self, hidden_states: 0)
    return Case(reference, candidate, correct, sound(800)[None], sound(813)[None], output)
