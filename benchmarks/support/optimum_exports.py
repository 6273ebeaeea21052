"""Models as `optimum-cli` exports them, made on first use and cached outside the repository."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import safetensors.numpy
from huggingface_hub import hf_hub_download

from tests.support.exports import cache_folder

# It needs an older transformers than the tests do, so it has an environment of its own.
OPTIMUM = Path(__file__).parents[2] / ".venv-optimum" / "bin" / "optimum-cli"

_TIMM_TO_TRANSFORMERS = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"\.layer(\d)": lambda found: f".encoder.stages.{int(found[1]) - 1}.layers",
}


def optimum_export(repository, task, convert=None):
    """The folder of the ONNX files, the configuration and any tokenizer.

    `convert(repository, folder)` writes a checkpoint to export in place of the published one.
    """
    folder = cache_folder() / f"optimum-{repository.rpartition('/')[2].lower()}"
    if folder.exists():
        return folder
    if not OPTIMUM.exists():
        raise SystemExit(f"to export {repository}, first run `make .venv-optimum/.installed`")
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        if convert:
            convert(repository, Path(staging))
        model, output = staging if convert else repository, Path(staging, "export")
        command = [OPTIMUM, "export", "onnx", "--model", model, "--task", task, output]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        output.rename(folder)
    return folder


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
