"""The manual's examples run, its reference is current, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT

import fedcmi_flwr
from fedcmi_flwr.cli import main
from fedcmi_flwr.study.file import read_study

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
ESTIMATE = r"(-?\d\.\d+) \((-?\d\.\d+) to (-?\d\.\d+)\)"


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def assert_quotes_the_gap(text, point):
    gap = point.gap["participation"]
    quoted = re.search(rf"participation\s+gap\s+is\s+{ESTIMATE}", text).groups()
    assert [gap.value, gap.low, gap.high] == pytest.approx([*map(float, quoted)], abs=0.005)


def test_the_tutorial_gives_what_it_shows(monkeypatch):
    text = page("tutorial")
    for name, body in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(body)
    monkeypatch.syspath_prepend(".")
    runpy.run_path("make_table.py")
    run, narrow, fit = map(shlex.split, re.findall(r"^fedcmi (.*)", text, re.MULTILINE))

    assert main(run) == 0
    assert Path("ledgers/clinics/report.html").is_file()
    (point,) = fedcmi_flwr.analyze("ledgers/clinics").points
    assert_quotes_the_gap(text, point)
    assert_quotes_the_gap((ROOT / "README.md").read_text(), point)

    assert main(narrow) == 0
    assert fedcmi_flwr.analyze("ledgers/clinics").points[0].stopping.reason == "margin"

    assert main(fit) == 0
    ill = runpy.run_path("predict.py")["probabilities"]["yes"]
    assert ill[0] < 0.5 < ill[1]
    assert_quotes_the_gap(text, runpy.run_path("notebook.py")["result"].points[0])


def test_the_readmes_study_is_the_tutorials():
    studies = []
    for text in ((ROOT / "README.md").read_text(), page("tutorial")):
        Path("clinics.toml").write_text(blocks("toml", text)[0])
        studies.append(read_study("clinics.toml", {}).points[0].study)
    assert studies[0] == studies[1]


@pytest.mark.parametrize("name", ["data", "training", "studies", "sites", "privacy"])
def test_every_example_of_a_study_is_valid(name):
    assert blocks("toml", page(name))
    for keys in blocks("toml", page(name)):
        Path("study.toml").write_text(keys)
        assert read_study("study.toml", {}).points


def test_a_snippet_gives_the_figure_in_its_comment():
    text = page("methods")
    exec("".join(blocks("python", text)), space := {})
    figures = re.findall(r"(.+)  # (\d[\d.]*)$", text, re.MULTILINE)
    assert figures
    for expression, figure in figures:
        assert eval(expression, space) == pytest.approx(float(figure), abs=5e-4)


def test_the_exact_problem_is_solved():
    Path("toy.json").write_text(blocks("json", page("methods"))[0])
    (toy,) = fedcmi_flwr.exact("toy.json").to_dict()["toys"]
    assert toy["expected"]["gap"]["total"] == pytest.approx(0.231, abs=5e-4)


def test_the_modules_that_the_manual_names_need_no_import_of_their_own():
    code = "import fedcmi_flwr; fedcmi_flwr.theory.exact; fedcmi_flwr.report.write"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]
    assert page("reference") == reference() + "\n", "Run `make reference`."


def test_every_public_name_is_documented():
    assert not [name for name in fedcmi_flwr.__all__ if f"`{name}" not in page("results")]


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        linked = file.parent / target if target else file
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_file_and_folder_that_the_architecture_names_exists():
    paths = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?|\w+\.py)`", page("architecture")))
    assert len(paths) > 20
    folders = ROOT, ROOT / "fedcmi_flwr"
    assert not [path for path in paths if not any((top / path).exists() for top in folders)]
