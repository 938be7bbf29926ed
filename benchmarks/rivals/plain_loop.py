"""A plain PyTorch loop. Its arguments are the folders of some tasks."""

import sys

import torch

from benchmarks.rivals.task import Task


def train(task: Task) -> None:
    parameters = list(task.model.parameters())
    server = [parameter.detach().clone() for parameter in parameters]
    for round_ in range(1, task.settings["rounds"] + 1):
        total = [torch.zeros_like(weight) for weight in server]
        for client, size in enumerate(task.sizes):
            task.train(client, round_)
            with torch.no_grad():
                for parameter, part, start in zip(parameters, total, server, strict=True):
                    part.add_(parameter, alpha=size)
                    parameter.copy_(start)
        server = [part / sum(task.sizes) for part in total]
        with torch.no_grad():
            for parameter, weight in zip(parameters, server, strict=True):
                parameter.copy_(weight)
        task.end_round()


if __name__ == "__main__":
    for task in map(Task, sys.argv[1:]):
        train(task)
        task.finish("loop")
