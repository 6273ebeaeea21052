"""Whisper-tiny's encoder behind its log-mel spectrogram, as one model from sound to hidden states.

    python examples/whisper_log_mel.py whisper.stcm     # needs torch and transformers
    stc serve whisper.stcm

`samples` is [batch, length] at 16 kHz, and is padded or cut to 30 seconds.
"""

import argparse
import io
import warnings

import onnx
import torch
from torch import nn
from transformers import WhisperFeatureExtractor, WhisperModel

import npu

WHISPER = "openai/whisper-tiny"


class LogMel(nn.Module):
    """What `WhisperFeatureExtractor` computes. `torch.stft` is exported as ONNX's STFT."""

    def __init__(self, extractor):
        super().__init__()
        self.length, self.frame, self.hop = (
            extractor.n_samples,
            extractor.n_fft,
            extractor.hop_length,
        )
        self.register_buffer("window", torch.hann_window(self.frame))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32))

    def forward(self, samples):
        silence = samples.new_zeros(samples.shape[0], self.length)
        padded = torch.cat([samples, silence], 1)[:, : self.length]
        spectra = torch.stft(padded, self.frame, self.hop, window=self.window, return_complex=False)
        power = spectra[:, :, :-1].square().sum(-1)
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        floor = levels.amax((1, 2), keepdim=True) - 8
        return (torch.maximum(levels, floor) + 4) / 4


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_mel = LogMel(WhisperFeatureExtractor.from_pretrained(WHISPER))
        self.encoder = WhisperModel.from_pretrained(WHISPER).encoder

    def forward(self, samples):
        return self.encoder(self.log_mel(samples)).last_hidden_state


def exported():
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Listener().eval(),
            (torch.zeros(2, 16_000),),
            file,
            input_names=["samples"],
            output_names=["last_hidden_state"],
            dynamic_axes={"samples": {0: "batch", 1: "length"}},
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def main():
    parser = argparse.ArgumentParser(description="Compile Whisper's encoder with its spectrogram.")
    parser.add_argument("output", help="the .stcm file to write")
    output = parser.parse_args().output
    npu.compile(exported()).save(output)


if __name__ == "__main__":
    main()
