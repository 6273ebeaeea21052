"""What `tests.support.exports` exports. Both of torch's exporters are used, at several opsets."""

import io
import warnings

import torch
import transformers
from torch import nn

from tests.support import published


class _Calling(nn.Module):
    """A model with tensors for its arguments and results."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self._function = model, function

    def forward(self, *tensors):
        return self._function(self.model, *tensors)


def export(model, function, inputs, outputs):
    """With torch.export. `inputs` has an example of each, and the names of its free axes."""
    program = torch.onnx.export(
        _Calling(model, function).eval(),
        tuple(example for example, _ in inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(tuple(axes for _, axes in inputs.values()),),
        verbose=False,
    )
    return program.model_proto.SerializeToString()


def trace(model, function, inputs, outputs, opset):
    """The same with the older exporter, which leaves arithmetic on shapes in the graph."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Calling(model, function).eval(),
            tuple(example for example, _ in inputs.values()),
            file,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
            opset_version=opset,
            dynamo=False,
        )
    return file.getvalue()


def _images(size=224, **more_axes):
    axes = {0: "batch"} | {axis: name for name, axis in more_axes.items()}
    return {"pixel_values": (torch.zeros(2, 3, size, size), axes)}


def _tokens(*names):
    return {x: (torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "tokens"}) for x in names}


def _logits(model, *tensors):
    return model(*tensors).logits


def resnet_50():
    model = transformers.ResNetForImageClassification.from_pretrained(published.RESNET50)
    return export(model, _logits, _images(), ["logits"])


def bert_base():
    model = transformers.BertModel.from_pretrained(published.BERT)
    inputs = _tokens("input_ids", "attention_mask", "token_type_ids")
    return export(model, lambda m, *x: m(*x)[:2], inputs, ["last_hidden_state", "pooler_output"])


def text_model(model, output="logits"):
    """An encoder, with the inputs that optimum gives it."""
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] * (model.config.model_type == "bert")
    return trace(model, lambda m, *x: m(*x)[output], _tokens(*names), [output], opset=17)


def _classifier(repository):
    return text_model(transformers.AutoModelForSequenceClassification.from_pretrained(repository))


def minilm_reranker():
    return _classifier(published.RERANKER)


def distilbert_sentiment():
    return _classifier(published.SENTIMENT)


def vit_base():
    model = transformers.ViTForImageClassification.from_pretrained(published.VIT)
    return trace(model, _logits, _images(), ["logits"], opset=14)


def whisper_tiny_encoder():
    model = transformers.WhisperModel.from_pretrained(published.WHISPER).encoder
    inputs = {"input_features": (torch.zeros(2, 80, 3000), {0: "batch"})}
    return trace(model, lambda m, x: m(x)[0], inputs, ["last_hidden_state"], opset=17)


def distilgpt2():
    """`past` and `present` are (layers * 2, batch, heads, tokens, 64)."""

    def step(model, input_ids, past):
        cache = transformers.DynamicCache()
        for layer in range(model.config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, torch.stack([x for each in cache.layers for x in (each.keys, each.values)])

    model = transformers.GPT2LMHeadModel.from_pretrained(published.DISTILGPT2)
    past = (torch.zeros(12, 2, 12, 3, 64), {1: "batch", 3: "earlier"})
    return export(model, step, _tokens("input_ids") | {"past": past}, ["logits", "present"])


def _trained(model, logits, images, steps):
    """On scikit-learn's digits, as `images` presents them."""
    rows, labels = published.digit_rows(held_out=False)
    examples, labels = torch.from_numpy(images(rows)), torch.from_numpy(labels)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(examples), (32,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits(model, examples[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    return model


def _convolution(inputs, outputs, size=1, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return layer, nn.BatchNorm2d(outputs)


class _InvertedResidual(nn.Module):
    """MobileNetV3's block: expand, filter each channel, squeeze and excite, project."""

    def __init__(self, inputs, outputs, size, stride):
        super().__init__()
        wide = 4 * inputs
        expand, each = _convolution(inputs, wide), _convolution(wide, wide, size, stride, wide)
        self.filter = nn.Sequential(*expand, nn.ReLU6(), *each, nn.Hardswish())
        squeeze, excite = nn.Conv2d(wide, inputs, 1), nn.Conv2d(inputs, wide, 1)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Hardsigmoid()
        )
        self.project = nn.Sequential(*_convolution(wide, outputs))
        self.is_residual = (inputs, stride) == (outputs, 1)

    def forward(self, x):
        filtered = self.filter(x)
        y = self.project(filtered * self.gate(filtered))
        return x + y if self.is_residual else y


def digits_mobilenet():
    """It is trained because a deep network of random weights magnifies any rounding."""
    torch.manual_seed(0)
    blocks = [(8, 16, 3, 2), (16, 16, 3, 1), (16, 24, 5, 2), (24, 24, 5, 1), (24, 24, 5, 1)]
    model = nn.Sequential(
        *_convolution(3, 8, 3, 2),
        nn.Hardswish(),
        *(_InvertedResidual(*each) for each in blocks),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 10),
    )
    model = _trained(model, nn.Sequential.__call__, published.digit_pictures, steps=150)
    return trace(model, nn.Sequential.__call__, _images(32, height=2, width=3), ["logits"], 11)


class _Bottleneck(nn.Module):
    """MobileNetV2's block: expand, filter each channel, project."""

    def __init__(self, inputs, outputs, expansion, stride):
        super().__init__()
        wide = expansion * inputs
        expand = _activated(inputs, wide) if expansion > 1 else ()
        each = _activated(wide, wide, 3, stride, wide)
        self.layers = nn.Sequential(*expand, *each, *_convolution(wide, outputs))
        self.is_residual = (inputs, stride) == (outputs, 1)
        nn.init.normal_(each[0].weight, mean=1 / 9, std=1 / 9)
        if self.is_residual:
            nn.init.constant_(self.layers[-1].weight, 0.3)

    def forward(self, x):
        return x + self.layers(x) if self.is_residual else self.layers(x)


def _activated(*arguments):
    layer, norm = _convolution(*arguments)
    nn.init.uniform_(norm.bias, 0.5, 1.5)
    return layer, norm, nn.ReLU6()


def random_mobilenet_v2():
    """MobileNetV2 at full size, with random weights that do not magnify rounding.

    Its depthwise filters mostly smooth, its residual branches are weak, and most values pass each
    ReLU6. The batch norms take their statistics from real pictures.
    """
    torch.manual_seed(0)
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    layers, width = [*_activated(3, 32, 3, 2)], 32
    for stage, (outputs, repeats, stride) in enumerate(stages):
        for step in [stride] + [1] * (repeats - 1):
            layers.append(_Bottleneck(width, outputs, 6 if stage else 1, step))
            width = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    model = nn.Sequential(*layers, *_activated(width, 1280), *head)
    torch.optim.swa_utils.update_bn([torch.from_numpy(published.calibration_pictures())], model)
    return trace(model, nn.Sequential.__call__, _images(), ["logits"], opset=17)


def digits_lstm():
    """Two bidirectional layers, which read a digit row by row."""

    def logits(model, rows):
        return model["dense"](model["lstm"](rows)[0].mean(1))

    torch.manual_seed(0)
    lstm = nn.LSTM(8, 48, num_layers=2, batch_first=True, bidirectional=True)
    model = nn.ModuleDict({"lstm": lstm, "dense": nn.Linear(96, 10)})
    model = _trained(model, logits, lambda rows: rows, steps=300)
    inputs = {"rows": (torch.zeros(1, 8, 8), {0: "batch", 1: "steps"})}
    return trace(model, logits, inputs, ["logits"], opset=12)
