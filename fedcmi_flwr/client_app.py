"""The Flower ClientApp, on simulated and real nodes alike. The training itself is in `clients/`."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcmi_flwr.clients.hosting import answer, answer_query, find_node
from fedcmi_flwr.wire.internals import tune_simulation

app = ClientApp()
tune_simulation()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the message's clients on the records that U selects, and reply with their updates."""
    return answer(find_node(message, context), message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Score the message's weights on its clients' records, and reply with losses or sums."""
    return answer(find_node(message, context), message)


@app.query("introduce")
@app.query("describe")
@app.query("tally")
def query(message: Message, context: Context) -> Message:
    """Tell of a real node's data before the rounds, or sum up its runs after them."""
    return answer_query(message, context)
