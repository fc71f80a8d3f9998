import json
import re

import pytest

from examples import with_transformers, with_trl
from tests.helpers import invoke_command
from tests.transformers_jobs import TOKENIZER, build_classifier, build_llama

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def run_example(module, model, directory, metric, *options):
    model.save_pretrained(directory / "model")
    TOKENIZER.save_pretrained(directory / "model")
    output = invoke_command(module, "--data", directory, "--model", directory / "model", *options)
    return float(re.search(rf"{metric} ([\d.]+), .*CPU time", output)[1])


@pytest.mark.parametrize(
    "options", [["--rule", "stock"], [], ["--rule", "prioritized", "--group-by-length"]], ids=str
)
def test_the_classifier_example_learns(tmp_path, options):
    rows = [f"w{2 + n % 2} " + "w9 " * (n % 3) + f"\t{n % 2}" for n in range(384)]
    for name in ("train", "dev"):
        (tmp_path / f"{name}.tsv").write_text("\n".join(["sentence\tlabel", *rows]))
    options = [*options, "--learning-rate", 0.03, "--epochs", 6]
    model = build_classifier(num_labels=2)
    assert run_example(with_transformers, model, tmp_path, "accuracy", *options) > 0.95


@pytest.mark.parametrize("rule", ["stock", "adaptive"])
def test_the_sft_example_learns(tmp_path, rule):
    rows = [json.dumps({"question": f"w{2 + n}", "answer": "w7 w7 w7 "}) for n in range(16)]
    for name in ("train", "test"):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    options = ["--rule", rule, "--learning-rate", 0.03]
    assert run_example(with_trl, build_llama(), tmp_path, "loss", *options) < 3.5
