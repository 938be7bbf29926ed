"""The Flower app that the launcher submits: this package's code and one job."""

import hashlib
from pathlib import Path

import tomli_w

import fedcmi_flwr
from fedcmi_flwr.study.job import JOB_FILE, Job


def source_files() -> dict[str, Path]:
    """The package's modules by their installed path, in a wheel, a checkout or a bundle."""
    package = Path(fedcmi_flwr.__file__).parent
    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    for name in ("strategies", "clients", "experiments"):
        folder = next(Path(r, name) for r in fedcmi_flwr.__path__ if Path(r, name).is_dir())
        files |= {f"{name}/{f.relative_to(folder).as_posix()}": f for f in folder.rglob("*.py")}
    return dict(sorted(files.items()))


def code_hash() -> str:
    digest = hashlib.sha256()
    for name, file in source_files().items():
        digest.update(name.encode() + file.read_bytes())
    return digest.hexdigest()[:12]


def write_app(job: Job, folder: Path) -> Path:
    package = folder / "fedcmi_flwr"
    for name, file in source_files().items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(file.read_bytes())
    (package / JOB_FILE.name).write_text(job.model_dump_json(), encoding="utf-8")
    components = {
        "serverapp": "fedcmi_flwr.server_app:app",
        "clientapp": "fedcmi_flwr.client_app:app",
    }
    project = {
        "project": {"name": "fedcmi-flwr", "version": fedcmi_flwr.__version__, "dependencies": []},
        "tool": {"flwr": {"app": {"publisher": "fedcmi", "components": components}}},
    }
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return folder
