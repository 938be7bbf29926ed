import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split


def build():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def load_data(partition, count):
    generator = torch.Generator().manual_seed(partition)
    labels = (partition + torch.randint(3, [count], generator=generator)) % 10
    images = torch.randn(count, 3, 32, 32, generator=generator) + labels.view(-1, 1, 1, 1) / 5
    train, test = random_split(TensorDataset(images, labels), [0.8, 0.2], generator)
    return DataLoader(train, batch_size=32, shuffle=True), DataLoader(test, batch_size=32)


def add_error(message, context, call_next):
    reply = call_next(message, context)
    metrics = reply.content["metrics"]
    if "eval_acc" in metrics:
        metrics["eval_error"] = 1 - metrics["eval_acc"]
    return reply


client = ClientApp(mods=[add_error])
server = ServerApp()


def prepare(message, context):
    model = build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, *load_data(context.node_config["partition-id"], context.run_config["records"])


@client.train()
def train(message, context):
    model, loader, _ = prepare(message, context)
    optimizer = torch.optim.SGD(model.parameters(), context.run_config["lr"], momentum=0.9)
    for images, labels in loader:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
@torch.no_grad()
def evaluate(message, context):
    model, _, loader = prepare(message, context)
    loss, correct, count = 0.0, 0, len(loader.dataset)
    for images, labels in loader:
        logits = model(images)
        loss += cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()
    metrics = {"eval_loss": loss / count, "eval_acc": correct / count, "num-examples": count}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_train=context.run_config["fraction-train"])
    strategy.start(grid, ArrayRecord(build().state_dict()), context.run_config["num-server-rounds"])
