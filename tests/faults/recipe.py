"""A user's function with client state, which in one round obeys the file `order` in a folder."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn


def train(net, loader, epochs, lr, round, state, send, received, *, folder, fails_in):
    with Path(folder, "rounds").open("a") as log:
        print(round, file=log)
    if round == fails_in:
        obey(Path(folder, "order"))
    state["rounds"] = state.get("rounds", 0) + 1
    bias = list(net.parameters())[-1]
    for x, y in list(loader) * epochs:
        net.zero_grad()
        nn.functional.cross_entropy(net(x) + received.get("bias", 0), y).backward()
        for name, parameter in net.named_parameters():
            state[name] = 0.5 * state.get(name, 0) + parameter.grad
            parameter.data -= lr / state["rounds"] * state[name]
    send["bias"] = bias


def obey(order):
    if order.read_text() == "hold":
        order.with_name(f"held-{os.getpid()}").touch()
    while order.read_text() == "hold":
        time.sleep(0.05)
    if order.read_text() == "raise":
        raise ValueError("out of cheese")
    if order.read_text() == "exhaust":
        order.write_text("")
        torch.empty(2**60, dtype=torch.uint8)
    if order.read_text() == "exit":
        sys.exit(0)
    if order.read_text() == "print":
        print("to standard output", flush=True)
        print("to standard error", file=sys.stderr)
