"""Each examples/with_*.py runs when it is copied out of the checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python
from tests.transformers_jobs import TOKENIZER, build_classifier, build_llama

SCRIPTS = sorted((ROOT / "examples").glob("with_*.py"))
JAX_PYTHON = ROOT / ".venv-jax/bin/python"  # made by `make test`
MODEL_FACTORIES = {
    "with_transformers": lambda: build_classifier(num_labels=2),
    "with_trl": build_llama,
}
# With -I, neither the checkout nor the script's directory is on sys.path.
LAUNCHER = """
import runpy, sys
site, sys.argv = sys.argv[1], sys.argv[2:]
sys.path.insert(0, site)
runpy.run_path(sys.argv[0], run_name="__main__")
assert sys.modules["sbloader"].__file__.startswith(site)
"""


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The package installed from a wheel and from a git URL, by form."""
    source = tmp_path_factory.mktemp("source")
    (source / "repository").mkdir()
    git = ["git", "-C", source / "repository", "-c", "user.name=a", "-c", "user.email=a@localhost"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for arguments in (["add", "sbloader", "pyproject.toml", "README.md"], ["commit", "-qm", "a"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *arguments], check=True)
    subprocess.run([*git, "checkout", "--quiet", "."], check=True)
    pip_options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run_python("-m", "pip", "wheel", *pip_options, source / "repository", cwd=source)
    packages = {"wheel": next(source.glob("*.whl")), "git": f"git+{source.as_uri()}/repository"}
    for form, package in packages.items():
        run_python("-m", "pip", "install", *pip_options, "--target", source / form, package)
    return {form: source / form for form in packages}


def test_both_forms_install_the_same_files(sites):
    wheel, git = (
        {path.relative_to(site) for path in site.glob("sbloader/**/*")} for site in sites.values()
    )
    assert wheel == git
    assert {"py.typed", "page.html"} <= {path.name for path in wheel}


def write_transformers_inputs(model, directory):
    """Save a tiny model and tiny datasets, and return the options that name them."""
    model.save_pretrained(directory / "model")
    TOKENIZER.save_pretrained(directory / "model")
    for name in ("train.tsv", "dev.tsv"):
        (directory / name).write_text("sentence\tlabel\n" + "w2\t0\nw3\t1\n" * 64)
    for name in ("train.jsonl", "test.jsonl"):
        (directory / name).write_text('{"question": "w2", "answer": "w7 "}\n' * 8)
    return ["--data", directory, "--model", directory / "model"]


def test_the_jax_environment_has_no_torch():
    result = run_python("-c", "import torch", python=JAX_PYTHON, check=False)
    assert "No module named 'torch'" in result.stderr


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_copied_example_trains(sites, script, tmp_path):
    site = sites[["wheel", "git"][SCRIPTS.index(script) % 2]]
    python = JAX_PYTHON if script.stem == "with_jax" else sys.executable
    build_model = MODEL_FACTORIES.get(script.stem)
    options = write_transformers_inputs(build_model(), tmp_path) if build_model else []
    command = ["-I", "-c", LAUNCHER, site, shutil.copy(script, tmp_path), *options]
    output = run_python(*command, python=python, cwd=tmp_path).stdout
    if build_model:
        assert re.search(r"accuracy [\d.]+, wall time", output)
    else:
        error, fraction = re.search(r"([\d.]+)% error after training on (\d+)%", output).groups()
        assert float(error) < 3
        assert int(fraction) < 90
