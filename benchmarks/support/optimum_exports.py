"""Checkpoints that must be converted before `optimum-cli` can export them."""

import json
import re
from pathlib import Path

import safetensors.numpy
from huggingface_hub import hf_hub_download

_TIMM_TO_TRANSFORMERS = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"\.layer(\d)": lambda found: f".encoder.stages.{int(found[1]) - 1}.layers",
}


def detr_without_timm(repository, folder):
    """The same weights in transformers' own ResNet, since timm would bring in torchvision."""
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    backbone = {"model_type": "resnet", "out_features": [f"stage{n}" for n in (1, 2, 3, 4)]}
    config |= {"use_timm_backbone": False, "use_pretrained_backbone": False}
    config |= {"backbone": None, "backbone_config": backbone}
    (folder / "config.json").write_text(json.dumps(config))

    def renamed(name):
        for pattern, replacement in _TIMM_TO_TRANSFORMERS.items():
            name = re.sub(pattern, replacement, name)
        return name

    weights = safetensors.numpy.load_file(hf_hub_download(repository, "model.safetensors"))
    weights = {renamed(name): tensor for name, tensor in weights.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
