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

from fedcmi_flwr.clients.trainers.dropout import dropped

NARROW = 16  # outputs of a dense layer
_ATTEND = functional.scaled_dot_product_attention
_HEADS: Any = functional.multi_head_attention_forward


def _projections(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Three products. To take one apart, forward and backward, costs more than it does itself."""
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

    def drop(self, x: Tensor, probability: float, axes: int | None = None) -> Tensor:
        return x

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, probability: float, **more: Any
    ) -> Tensor:
        return _ATTEND(q, k, v, mask, **more)

    def _dropout(
        self, spread: int | None, x: Tensor, p: float, training: bool, inplace: bool
    ) -> Tensor:
        if not training or not p:
            return x
        # Channels drop whole. Torch takes the first two axes for them, but for one lone signal.
        axes = None if spread is None else 1 if (spread, x.ndim) == (1, 2) else 2
        return x.copy_(self.drop(x, p, axes)) if inplace else self.drop(x, p, axes)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **more: Any,
    ) -> Tensor:
        return self.attend(query, key, value, attn_mask, dropout_p, is_causal=is_causal, **more)

    def _heads(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return _OPEN_HEADS(*args, **kwargs)


class Rewrites(WithoutDropout):
    """For one task under `vmap`. Any other noise is an error there."""

    def __init__(self, key: Tensor | None, step: int) -> None:
        """Without a `key`, nothing is dropped."""
        super().__init__()
        self._key, self._call = key, step << 12
        self._replacements |= {functional.embedding: _embedding, functional.linear: _linear}

    def drop(self, x: Tensor, probability: float, axes: int | None = None) -> Tensor:
        self._call += 1
        return x if self._key is None else dropped(x, probability, self._key, self._call, axes)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, probability: float, **more: Any
    ) -> Tensor:
        if more.get("enable_gqa"):
            k, v = (heads.repeat_interleave(q.shape[-3] // heads.shape[-3], -3) for heads in (k, v))
        scale = more.get("scale")
        scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
        if more["is_causal"]:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is None:
            weights = scores.softmax(-1)
        else:
            mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            sees = (mask != -math.inf).any(-1, keepdim=True)  # or else it gives zeros, not NaN
            weights = (scores + mask.where(sees, 0)).softmax(-1) * sees
        return (self.drop(weights, probability) if probability else weights) @ v


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A CPU takes a narrow product several times as fast with its long side last."""
    if weight.ndim != 2 or len(weight) >= NARROW:
        # Otherwise `vmap` may copy the weight, and its gradient, for each row of a sequence.
        return functional.linear(input.contiguous(), weight, bias)
    outputs = weight @ input.reshape(-1, input.shape[-1]).mT
    outputs = outputs if bias is None else outputs + bias[..., None]
    return outputs.mT.contiguous().view(*input.shape[:-1], -1)


def _embedding(ids: Tensor, weight: Tensor, padding_idx: int | None, **more: Any) -> Tensor:
    """`vmap` joins the tasks' tables, so an id past the end would read the next task's, and only
    the first task's padding would stay untrained."""
    if more["max_norm"] is not None or more["scale_grad_by_freq"] or more["sparse"]:
        raise NotImplementedError("an embedding with max_norm, scale_grad_by_freq or sparse")
    checked = torch.arange(len(weight), device=ids.device).index_select(0, ids.flatten())
    rows = functional.embedding(checked.view(ids.shape), weight)
    if padding_idx is None:
        return rows
    return rows.where((ids != padding_idx % len(weight))[..., None], rows.detach())
