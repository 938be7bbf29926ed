"""The data, model and local training that the rivals share."""

import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.rivals import modules


class Whiten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = x[..., 4:28, 4:28]
        deviation, mean = torch.std_mean(x, dim=(1, 2, 3), keepdim=True, correction=0)
        return (x - mean) / deviation


def network(name: str, inputs: int, hidden: int) -> nn.Sequential:
    def head(*widths: int) -> list[nn.Module]:
        pairs = zip(widths, (*widths[1:], 10), strict=True)
        return [nn.Flatten(), *(m for pair in pairs for m in (nn.Linear(*pair), nn.ReLU()))][:-1]

    def block(channels: int, outputs: int, *pool: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(*pool)]

    if name == "mlp":
        return nn.Sequential(*head(inputs, hidden))
    if name == "mnist-cnn":
        return nn.Sequential(*block(1, 32, 2), *block(32, 64, 2), *head(3136, 512))
    blocks = [*block(3, 64, 3, 2, 1), *block(64, 64, 3, 2, 1)]
    return nn.Sequential(Whiten(), *blocks, *head(2304, 384, 192))


class Task:
    """One training, read from the folder that the benchmark prepared."""

    def __init__(self, folder: str | Path, device: str = "cpu") -> None:
        self.folder = Path(folder)
        self.settings: dict[str, Any] = json.loads((self.folder / "task.json").read_text())
        stored = np.load(self.folder / "task.npz")
        arrays = {name: torch.from_numpy(values).to(device) for name, values in stored.items()}
        self.sizes: list[int] = arrays["sizes"].tolist()
        self.x, self.y = arrays["x"].split(self.sizes), arrays["y"].split(self.sizes)
        self.order = arrays["order"].split([self.settings["epochs"] * n for n in self.sizes], 1)
        self.everything = arrays["all_x"], arrays["all_y"]
        self.clients, keys = len(self.sizes), self.settings
        if keys["is_own"]:
            self.model = getattr(modules, keys["model"])(**keys["options"])
        else:
            self.model = network(keys["model"], self.x[0][0].numel(), keys["hidden"])
        nn.utils.vector_to_parameters(arrays["weights"], self.model.to(device).parameters())
        momentum = {"momentum": keys["momentum"]} if keys["momentum"] else {}
        self.optimizer = functools.partial(getattr(torch.optim, keys["optimizer"]), **momentum)
        self.stamps: list[float] = []

    def batches(self, client: int, round_: int) -> Iterator[tuple[Tensor, Tensor]]:
        if self.settings["batch_size"] == "full":
            yield from [(self.x[client], self.y[client])] * self.settings["epochs"]
            return
        for rows in self.order[client][round_ - 1].split(self.settings["batch_size"]):
            yield self.x[client][rows], self.y[client][rows]

    def train(self, client: int, round_: int) -> None:
        optimizer = self.optimizer(self.model.parameters(), lr=self.settings["lr"])
        for x, y in self.batches(client, round_):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(x), y).backward()
            optimizer.step()

    def end_round(self) -> None:
        if self.x[0].is_cuda:
            torch.cuda.synchronize()
        self.stamps.append(time.time())

    @torch.no_grad()
    def finish(self, name: str) -> None:
        """Evaluate on the whole supersample, and leave the results for the benchmark."""
        x, y = self.everything
        self.model.eval()
        outputs = torch.cat([self.model(part) for part in x.split(100)])
        losses = nn.functional.cross_entropy(outputs, y, reduction="none")
        self.stamps[-1] = time.time()
        weights = nn.utils.parameters_to_vector(self.model.parameters())
        np.savez(
            partial := self.folder / "partial.npz",
            stamps=self.stamps,
            weights=weights,
            losses=losses,
        )
        partial.replace(self.folder / f"{name}.npz")
