"""Part of stored ledgers' studies, so it must not change."""

from torch.nn import functional


def losses(model, batch):
    x, y = batch
    return {"hinge": functional.multi_margin_loss(model(x), y, reduction="none")}
