"""The functions that `vmap` gets wrong, runs slowly or cannot seed by task, written another way."""

import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

NARROW = 16  # outputs of a dense layer
_GOLDEN, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_ATTEND = functional.scaled_dot_product_attention
_ATTEND_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS: Any = functional.multi_head_attention_forward


def scrambled(counters: Tensor) -> Tensor:
    """Make random int32 from distinct int64, by SplitMix64 (Steele et al. 2014)."""
    bits = counters * _GOLDEN
    for shift, factor in (30, _FIRST), (27, _SECOND):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return (bits >> 32).int()


def _projections(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Project by three products, which costs less than to take one apart."""
    biases = [None] * 3 if bias is None else bias.chunk(3)
    q, k, v = (q.contiguous(),) * 3 if q is k is v else (q, k, v)
    return tuple(map(functional.linear, (q, k, v), weight.chunk(3), biases))


# A mode sees only the outermost function. This copy does not announce itself, so what it calls
# is seen.
_OPEN_HEADS = types.FunctionType(
    _HEADS.__code__,
    _HEADS.__globals__
    | {"has_torch_function": lambda _: False, "_in_projection_packed": _projections},
    argdefs=_HEADS.__defaults__,
)


class WithoutDropout(TorchFunctionMode):
    """Torch's own functions, with all the dropout that `Rewrites` can draw switched off."""

    def __init__(self) -> None:
        super().__init__()
        self.called: set[Callable[..., Any]] = set()
        self._replacements: dict[Callable[..., Any], Callable[..., Any]] = {
            functional.dropout: partial(self._dropout, None),
            functional.dropout1d: partial(self._dropout, 1),
            functional.dropout2d: partial(self._dropout, 2),
            _ATTEND: self._attention,
            _HEADS: self._heads,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.add(func)
        return self._replacements.get(func, func)(*args, **kwargs or {})

    def _dropout(
        self, spread: int | None, x: Tensor, p: float, training: bool, inplace: bool
    ) -> Tensor:
        return x

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor:
        given: dict[str, Any] = dict(zip(_ATTEND_NAMES, args, strict=False)) | kwargs
        given["dropout_p"] = 0.0
        return _ATTEND(**given)

    def _heads(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return _OPEN_HEADS(*args, **kwargs)


class Rewrites(WithoutDropout):
    """Functions for one task under `vmap`, where any other noise than this dropout is an error.

    A mask is a function of the task, the call and the position. All tasks share one random number
    for each position, and each multiplies it by its own odd `key`: a bijection of 32 bits.
    Without a key, nothing is dropped.
    """

    def __init__(self, key: Tensor | None, step: int) -> None:
        super().__init__()
        self._key, self._call = key, step << 12
        self._replacements |= {
            functional.embedding: _embedding,
            functional.linear: _linear,
            functional.conv2d: _convolution,
            functional.max_pool2d: partial(_pooling, functional.max_pool2d),
            functional.avg_pool2d: partial(_pooling, functional.avg_pool2d),
            functional.adaptive_avg_pool2d: partial(_pooling, functional.adaptive_avg_pool2d),
            Tensor.view: _view,
        }

    def _dropout(
        self, spread: int | None, x: Tensor, p: float, training: bool, inplace: bool
    ) -> Tensor:
        if not training or not p or self._key is None:
            return x
        self._call += 1
        # Channels drop whole. Torch takes the first two axes for them, but for one lone signal.
        axes = x.ndim if spread is None else 1 if (spread, x.ndim) == (1, 2) else 2
        shape, first = [*x.shape[:axes], *[1] * (x.ndim - axes)], (self._call + 1) << 32
        shared = scrambled(torch.arange(first, first + math.prod(shape), device=x.device))
        factor: Tensor | int = 0
        if p < 1:
            kept = shared.view(shape) * self._key >= int(p * 2**32) - 2**31
            factor = kept.to(x.dtype).mul_(1 / (1 - p))
        return x.copy_(x * factor) if inplace else x * factor

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(_ATTEND_NAMES, args, strict=False)) | kwargs
        q, k, v = given["query"], given["key"], given["value"]
        mask, scale = given.get("attn_mask"), given.get("scale")
        if given.get("enable_gqa"):
            k, v = (heads.repeat_interleave(q.shape[-3] // heads.shape[-3], -3) for heads in (k, v))
        scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
        if given.get("is_causal"):
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is None:
            weights = scores.softmax(-1)
        else:
            mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            sees = (mask != -math.inf).any(-1, keepdim=True)  # or else it gives zeros, not NaN
            weights = (scores + mask.where(sees, 0)).softmax(-1) * sees
        return self._dropout(None, weights, given.get("dropout_p", 0), True, False) @ v


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Take a narrow product with its long side last, which a CPU does several times as fast."""
    if weight.ndim != 2 or len(weight) >= NARROW:
        # Otherwise `vmap` may copy the weight, and its gradient, for each row of a sequence.
        return functional.linear(input.contiguous(), weight, bias)
    outputs = weight @ input.reshape(-1, input.shape[-1]).mT
    outputs = outputs if bias is None else outputs + bias[..., None]
    return outputs.mT.contiguous().view(*input.shape[:-1], -1)


class _AsChannels(torch.autograd.Function):
    """Calls `layer(tasks, images, *weights)` once, with all the tasks' channels side by side.

    They lie last in memory, so that a CPU's vectors are full however narrow one task's layer is.
    Autograd sees the plain operations of `vmap` below, so no `backward` is needed.
    """

    @staticmethod
    def forward(layer: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return layer(1, *tensors)  # none of them is a task's own

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, layer: Callable[..., Tensor], *tensors: Tensor) -> Any:
        tasks = info.batch_size
        images, *weights = (
            tensor.expand(tasks, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        )
        images = images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
        outputs = layer(tasks, images, *(weight.flatten(0, 1) for weight in weights))
        return outputs.unflatten(1, (tasks, -1)), 1


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    def layer(tasks: int, images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.conv2d(images, weight, bias, stride, padding, dilation, tasks * groups)

    tensors = [input, weight] if bias is None else [input, weight, bias]
    if input.ndim != 4 or not input.is_cpu:
        return layer(1, *tensors)
    return _AsChannels.apply(layer, *tensors)


def _pooling(pool: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.ndim != 4 or not input.is_cpu:
        return pool(input, *args, **kwargs)
    return _AsChannels.apply(lambda _, images: pool(images, *args, **kwargs), input)


def _view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Copy images if they must be, as they may not lie in memory as the model expects."""
    is_shape = args and not isinstance(args[0], torch.dtype)
    return tensor.reshape(*args) if is_shape and tensor.ndim == 4 else tensor.view(*args, **kwargs)


def _embedding(ids: Tensor, weight: Tensor, padding_idx: int | None, **more: Any) -> Tensor:
    """Check the ids and hold the padding still, since `vmap` joins the tasks' tables into one."""
    if more["max_norm"] is not None or more["scale_grad_by_freq"] or more["sparse"]:
        raise NotImplementedError("an embedding with max_norm, scale_grad_by_freq or sparse")
    checked = torch.arange(len(weight), device=ids.device).index_select(0, ids.flatten())
    rows = functional.embedding(checked.view(ids.shape), weight)
    if padding_idx is None:
        return rows
    return rows.where((ids != padding_idx % len(weight))[..., None], rows.detach())
