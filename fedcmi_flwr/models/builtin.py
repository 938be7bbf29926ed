"""The built-in models. All but the LSTM have one form, which the batched trainer takes apart."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.keys import BUILT_IN_MODELS, ModelKeys

CROP = 24
EMBEDDING = 8


class Network(nn.Module):
    """An optional convolutional trunk, then dense layers with ReLU between them."""

    def __init__(self, trunk: nn.Sequential | None, widths: list[int]) -> None:
        super().__init__()
        self.trunk = trunk
        self.dense = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        x = self.dense[0]((x if self.trunk is None else self.trunk(x)).flatten(1))
        for layer in self.dense[1:]:
            x = layer(x.relu())
        return x


class Images(nn.Module):
    """Lays images out channels-last, in which convolutions are fastest."""

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, None] if x.ndim == 3 else x
        # A permuted view, since `contiguous(memory_format=...)` is not defined under vmap.
        pixels = x.permute(0, 2, 3, 1)
        return pixels.reshape(-1).view(pixels.shape).permute(0, 3, 1, 2)


class CropAndWhiten(nn.Module):
    """The fixed part of the CIFAR-10 pipeline: the central crop, at mean 0 and variance 1."""

    def forward(self, x: Tensor) -> Tensor:
        top, left = ((side - CROP) // 2 for side in x.shape[-2:])
        x = x[..., top : top + CROP, left : left + CROP]
        deviation, mean = torch.std_mean(x, dim=(1, 2, 3), keepdim=True, correction=0)
        return (x - mean) / deviation.clamp_min(x[0].numel() ** -0.5)


class CharLSTM(nn.Module):
    """An embedding, LSTMs and a dense layer, as Yuan et al. train on Shakespeare."""

    def __init__(self, vocabulary: int, widths: list[int], outputs: int, *, each: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, EMBEDDING)
        sizes = [EMBEDDING, *widths]
        self.lstm = nn.ModuleList(nn.LSTM(*pair, batch_first=True) for pair in pairwise(sizes))
        self.head = nn.Linear(sizes[-1], outputs)
        self.each = each  # an output for each token, or one after the last

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.lstm:
            x, _ = layer(x)
        if not self.each:
            x = x[torch.arange(len(x), device=x.device), attention_mask.sum(1) - 1]
        return self.head(x)


def build(model: ModelKeys, schema: Schema) -> nn.Module:
    """Build a built-in model for the data, or refuse one that does not fit it."""
    shape, outputs = schema.input_shape, schema.outputs
    if model.name not in BUILT_IN_MODELS:
        raise InputError(
            f"model.name: {model.name} is not {', '.join(BUILT_IN_MODELS)}, file.py:function or "
            "module:function"
        )
    if model.options:
        raise InputError(f"model.options is for your own model, and {model.name} is built in")
    if (model.name == "char-lstm") != bool(schema.vocabulary):
        raise InputError(
            f"model.name: {model.name} does not fit the data. Of the built-in models, char-lstm "
            "is for data.text, and the others are for numbers."
        )
    if schema.task == "segmentation":
        raise InputError(
            "model.name: no built-in model gives a class for each pixel or token. Name a model "
            "of your own, or set data.task."
        )
    match model.name:
        case "linear":
            return Network(None, [math.prod(shape), outputs])
        case "mlp":
            return Network(None, [math.prod(shape), *model.hidden, outputs])
        case "mnist-cnn":
            return _mnist_cnn((1, *shape) if len(shape) == 2 else shape, outputs)
        case "cifar-cnn":
            return _cifar_cnn(shape, outputs)
    each = schema.task == "next-token"
    return CharLSTM(schema.vocabulary or 0, model.hidden, outputs, each=each)


def _mnist_cnn(shape: tuple[int, ...], outputs: int) -> Network:
    """Build McMahan et al.'s CNN: 1,663,370 weights on MNIST."""
    channels, height, width = _image_shape("mnist-cnn", shape, least=4)
    trunk = nn.Sequential(
        Images(), *_block(channels, 32, nn.MaxPool2d(2)), *_block(32, 64, nn.MaxPool2d(2))
    )
    return Network(trunk, [64 * (height // 4) * (width // 4), 512, outputs])


def _cifar_cnn(shape: tuple[int, ...], outputs: int) -> Network:
    """Build McMahan et al.'s CIFAR-10 network: 1,068,298 weights."""
    channels, _, _ = _image_shape("cifar-cnn", shape, least=CROP)
    pool = nn.MaxPool2d(3, stride=2, padding=1)
    trunk = nn.Sequential(
        CropAndWhiten(), Images(), *_block(channels, 64, pool), *_block(64, 64, pool)
    )
    return Network(trunk, [64 * (CROP // 4) ** 2, 384, 192, outputs])


def _block(inputs: int, outputs: int, pool: nn.MaxPool2d) -> list[nn.Module]:
    # Pooling before ReLU is the same function as after it, on a quarter of the values.
    return [nn.Conv2d(inputs, outputs, 5, padding=2), pool, nn.ReLU()]


def _image_shape(name: str, shape: tuple[int, ...], least: int) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise InputError(
            f"model.name: {name} needs images of at least {least} x {least} pixels, "
            f"and a record has shape {shape}"
        )
    return shape
