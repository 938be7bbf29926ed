"""What a quickstart's task.py offers, with made-up images in place of its download."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.head = nn.Linear(4 * 3 * 3, 10)

    def forward(self, x):
        return self.head(functional.max_pool2d(self.conv(x).relu(), 2).flatten(1))


def load_data(partition_id, num_partitions, batch_size):
    """A partition's training and test loaders. Each class has a pattern, under noise."""
    patterns = torch.rand(10, 3, 8, 8, generator=torch.Generator().manual_seed(num_partitions))
    noise = torch.rand(250, 3, 8, 8, generator=torch.Generator().manual_seed(partition_id))
    pixels = (patterns.repeat(25, 1, 1, 1) + noise) / 2
    records = [{"img": (image - 0.5) / 0.5, "label": at % 10} for at, image in enumerate(pixels)]
    return DataLoader(records[:200], batch_size, True), DataLoader(records[200:], batch_size)


def train(net, trainloader, epochs, lr, device):
    net.to(device).train()
    criterion = nn.CrossEntropyLoss().to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    total = 0.0
    for _ in range(epochs):
        for batch in trainloader:
            optimizer.zero_grad()
            loss = criterion(net(batch["img"].to(device)), batch["label"].to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(trainloader))
