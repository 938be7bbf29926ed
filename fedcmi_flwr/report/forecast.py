"""A forecast in words and as a table, for both the terminal and a notebook."""

from fedcmi_flwr.report.tables import TextTable
from fedcmi_flwr.report.words import Digits
from fedcmi_flwr.results import ForecastResult

VERDICTS = {
    "more clients": "Doubling the clients helps more than doubling each one's data.",
    "more data": "Doubling each client's data helps more than doubling the clients.",
    "cannot tell": "This study cannot tell whether more clients or more data helps more.",
}


def told(result: ForecastResult) -> tuple[str, str, TextTable]:
    """The verdict, the number behind it, and the predictions."""
    rows = [result.base, *result.predictions]
    digits = Digits.fitting(row.unseen for row in rows)
    columns = {
        "K": [str(row.clients) for row in rows],
        "n": [str(row.samples) for row in rows],
        "predicted (noise range)": [digits.span(row.unseen) for row in rows],
    }
    title = f"Forecast (experimental) of the {result._loss_name} on unseen clients"
    return (
        VERDICTS[result.verdict],
        f"Doubling K beats doubling n by {digits.span(result.advantage)}.",
        TextTable(title, columns, 2, "The first row is the fit at the study's largest point"),
    )
