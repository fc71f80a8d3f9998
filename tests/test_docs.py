"""Runs every Python example in the manual, and checks its commands and links."""

import importlib
import re
import shlex
import shutil
import subprocess

import click
import pytest

from sbloader.torch._depth.phases import build_phases
from tests.helpers import ROOT, run_python, run_torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNERS = ("jax", "script", "torchrun")


def find_examples(page, runner=""):
    """A comment such as `<!-- run: jax -->` gives a block a process of its own."""
    found = re.findall(
        r"(?:<!-- run: (\w+) -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL
    )
    assert {kind for kind, _ in found} <= {"", *RUNNERS}
    return [code for kind, code in found if kind == runner]


@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for number, code in enumerate(find_examples(page)):
        exec(compile(code, f"{page.name}, example {number + 1}", "exec"), namespace)


@pytest.mark.parametrize(
    ("runner", "code"),
    [(kind, code) for kind in RUNNERS for p in PAGES for code in find_examples(p, kind)],
    ids=lambda value: value[:8],
)
def test_examples_that_need_their_own_process(runner, code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    if runner == "jax":
        run_python("example.py", python=ROOT / ".venv-jax/bin/python", cwd=tmp_path)
    elif runner == "script":
        run_python("example.py", cwd=tmp_path)
    else:
        run_torchrun(2, "example.py", cwd=tmp_path)


COMMANDS = [
    c for p in PAGES for c in re.findall(r"^\S*python -m (.*)", p.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_take_the_options_shown(command, tmp_path, monkeypatch):
    """Other tests run each command on small data; these would train for minutes to hours."""
    module, *arguments = shlex.split(command, comments=True)
    package = importlib.import_module(module)
    main = getattr(package, "main", None) or importlib.import_module(f"{module}.__main__").main
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "data/gsm8k", "data/sst2"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("reviews.csv", "cifar10.beton", "data/gsm8k/train.jsonl"):
        (tmp_path / name).touch()
    assert isinstance(main.make_context(module, arguments), click.Context)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_table_of_schedules():
    rows = re.findall(r"\|(.*)\| ([PC]+) \| ([PC]+) \|", (ROOT / "docs/depth.md").read_text())
    assert len(rows) == 4
    for arguments, *orders in rows:
        schedule = "alternate" if "alternate" in arguments else "shallow_first"
        for order in orders:
            made = build_phases(len(order), schedule, 0.75 if "0.75" in arguments else 0.5)
            assert "".join(phase[0] for phase in made) == order.lower()


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_first_example_runs_from_an_installed_copy(form, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "sbloader", source / "sbloader")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if form == "wheel":
        run_python("-m", "build", "--wheel", "--no-isolation", cwd=source)
        (package,) = (source / "dist").iterdir()
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package
    )
    assert (site / "sbloader/py.typed").exists()
    start = f"import sys; sys.path.insert(0, {str(site)!r})\n"
    end = "\nimport sbloader; sbloader.report(loader, 'report.html'); print(sbloader.__file__)"
    output = run_python("-I", "-c", start + find_examples(PAGES[0])[0] + end, cwd=tmp_path).stdout
    assert "'coverage': 1.0" in output
    assert str(site) in output
