"""A plain PyTorch loop."""

import sys

import torch

from benchmarks.rivals.task import Task

task = Task(sys.argv[1])
parameters = list(task.model.parameters())
server = [parameter.detach().clone() for parameter in parameters]
for round_ in range(1, task.settings["rounds"] + 1):
    total = [torch.zeros_like(weight) for weight in server]
    for client, size in enumerate(task.sizes):
        task.train(client, round_)
        with torch.no_grad():
            for parameter, own, start in zip(parameters, total, server, strict=True):
                own.add_(parameter, alpha=size)
                parameter.copy_(start)
    server = [own / sum(task.sizes) for own in total]
    with torch.no_grad():
        for parameter, weight in zip(parameters, server, strict=True):
            parameter.copy_(weight)
    task.end_round()
task.finish("loop")
