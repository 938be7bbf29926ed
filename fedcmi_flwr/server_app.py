"""The Flower ServerApp."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcmi_flwr.engines.server import serve_launcher, serve_plainly
from fedcmi_flwr.study.job import JOB_FILE

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if JOB_FILE.is_file():
        serve_launcher(grid)
    else:
        serve_plainly(grid, context.run_config)
