"""The manual's examples run, and its references are whole."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT
from pydantic import BaseModel

import fedcmi_flwr
from fedcmi_flwr.cli import _parser, main
from fedcmi_flwr.study.file import ready_studies
from fedcmi_flwr.study.keys import Study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_the_tutorial_and_the_readme_run(monkeypatch, capsys):
    text = page("tutorial")
    for name, body in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(body)
    runpy.run_path("make_table.py")
    assert main(shlex.split(re.search(r"^fedcmi (run .*)", text, re.MULTILINE)[1])) == 0
    assert "age, smoker=no, smoker=yes" in capsys.readouterr().err
    assert Path("ledgers/clinics/report.html").is_file()
    gap = fedcmi_flwr.analyze("ledgers/clinics").points[0].gap["participation"]
    assert gap.low > 0
    monkeypatch.syspath_prepend(".")
    assert (
        main(
            shlex.split(re.search(r"^fedcmi (fit .*?) +#", page("trained-model"), re.MULTILINE)[1])
        )
        == 0
    )
    exec(re.search(r"```python\n(.*?)```", page("trained-model"), re.DOTALL)[1], space := {})
    assert space["chances"]["true"][0] < space["chances"]["true"][1]
    result = runpy.run_path("notebook.py")["result"]
    assert result.points[0].gap["participation"].value == pytest.approx(gap.value, abs=0.01)

    readme = PAGES[0].read_text()  # its study is the tutorial's, with a margin
    Path("clinics.toml").write_text(re.search(r"```toml\n(.*?)```", readme, re.DOTALL)[1])
    (point,) = fedcmi_flwr.run("clinics.toml", engine="local", report=False).points
    quoted = re.search(r"participation gap is (\S+) \((\S+) to (\S+)\)", readme).groups()
    gap = point.gap["participation"]
    assert [gap.value, gap.low, gap.high] == pytest.approx([*map(float, quoted)], abs=0.005)


@pytest.mark.parametrize("name", ["results", "theory"])
def test_a_snippet_gives_the_figure_in_its_comment(name):
    (code,) = re.findall(r"```python\n((?:(?!```).)*  # \d.*?)```", page(name), re.DOTALL)
    exec(code, space := {})
    for expression, figure in re.findall(r"(.+)  # (\d[\d.]*)$", code, re.MULTILINE):
        assert eval(expression, space) == pytest.approx(float(figure), abs=5e-4)


def test_the_modules_that_the_manual_names_need_no_import_of_their_own():
    code = "import fedcmi_flwr; fedcmi_flwr.theory.exact; fedcmi_flwr.report.write"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_study_key_is_documented():
    for section, field in Study.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            for key in field.annotation.model_fields:
                assert re.search(rf"`{section}\.{key}\b", page("study") + page("data"))


def test_every_command_option_and_ready_study_is_documented():
    (verbs,) = _parser()._subparsers._group_actions
    for verb, parser in verbs.choices.items():
        assert f"fedcmi {verb}" in page("commands")
        for option in set(re.findall(r"--[\w-]+", parser.format_usage())):
            assert option in page("commands")
    for name in (*ready_studies(), *fedcmi_flwr.__all__):
        assert f"`{name}" in page("commands")


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        linked = file.parent / target if target else file
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_file_and_folder_that_the_architecture_names_exists():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text))
    assert len(paths) > 20
    assert not [
        p for p in paths if not (ROOT / "fedcmi_flwr" / p).exists() and not (ROOT / p).exists()
    ]
