"""Train the demo's LeNet-style network, and write it and its held-out digits to serving/digits.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), of the
UCI Machine Learning Repository, in the copy that scikit-learn ships.
"""

from collections import OrderedDict

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from serving.digits import HELD_OUT_PATH, MODEL_PATH

SEED = 0
EPOCHS = 30
BATCH_SIZE = 32
DARKEST_PIXEL = 16

# Written out, not exported, so that it is a clean first model to read with `stc inspect`: every
# node has a plain name, and folding the batch norms is left to the card's compiler.
GRAPH = """
<ir_version: 8, opset_import: ["" : 17], producer_name: "stream-npu">
digits (float[batch,1,8,8] image) => (float[batch,10] logits) {
    conv1 = Conv <pads = [1,1,1,1]> (image, conv1_weight, conv1_bias)
    norm1 = BatchNormalization (conv1, norm1_weight, norm1_bias, norm1_mean, norm1_var)
    relu1 = Relu (norm1)
    pool1 = MaxPool <kernel_shape = [2,2], strides = [2,2]> (relu1)
    conv2 = Conv <pads = [1,1,1,1]> (pool1, conv2_weight, conv2_bias)
    norm2 = BatchNormalization (conv2, norm2_weight, norm2_bias, norm2_mean, norm2_var)
    relu2 = Relu (norm2)
    pool2 = MaxPool <kernel_shape = [2,2], strides = [2,2]> (relu2)
    flatten = Flatten (pool2)
    dense1 = Gemm <transB = 1> (flatten, dense1_weight, dense1_bias)
    relu3 = Relu (dense1)
    logits = Gemm <transB = 1> (relu3, dense2_weight, dense2_bias)
}
"""


def main() -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    digits = load_digits()
    images = (digits.images[:, np.newaxis] / DARKEST_PIXEL).astype(np.float32)
    training_images, held_out_images, training_labels, held_out_labels = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=SEED
    )

    network = lenet()
    train(network, torch.from_numpy(training_images), torch.from_numpy(training_labels))
    guesses = network(torch.from_numpy(held_out_images)).argmax(dim=1).numpy()
    print(f"held-out accuracy: {np.mean(guesses == held_out_labels):.1%}")

    onnx.save(to_onnx(network), MODEL_PATH)
    np.savez_compressed(HELD_OUT_PATH, images=held_out_images, labels=held_out_labels)


def lenet() -> nn.Module:
    """The layers of GRAPH, under the same names."""
    layers = OrderedDict(
        conv1=nn.Conv2d(1, 8, kernel_size=3, padding=1),
        norm1=nn.BatchNorm2d(8),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(8, 16, kernel_size=3, padding=1),
        norm2=nn.BatchNorm2d(16),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        dense1=nn.Linear(16 * 2 * 2, 32),
        relu3=nn.ReLU(),
        dense2=nn.Linear(32, 10),
    )
    return nn.Sequential(layers)


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    network.eval()


def to_onnx(network: nn.Module) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    for node in model.graph.node:
        node.name = node.output[0]
    for key, tensor in network.state_dict().items():
        if tensor.is_floating_point():  # A batch norm also counts the batches it has seen.
            name = key.replace("running_", "").replace(".", "_")
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    main()
