import multiprocessing
import sys

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# Otherwise each DataLoader worker would import torch again.
multiprocessing.set_forkserver_preload(["tests.helpers"])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def reset_gradient_accumulation():
    """An Accelerator keeps this setting in a global, which every SelectiveLoader reads."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A class directory of dark images and one of bright images."""
    directory, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for label, name in enumerate(["dark", "bright"]):
        (directory / name).mkdir()
        for n in range(100):
            pixels = rng.integers(128, size=(16, 16, 3), dtype=np.uint8) + 100 * label
            Image.fromarray(pixels).save(directory / name / f"{n}.png")
    return directory


@pytest.fixture(scope="session")
def text_table(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "reviews.csv"
    rows = [f"film {n % 7} is {('bad', 'good')[n % 2]},{('neg', 'pos')[n % 2]}" for n in range(640)]
    path.write_text("\n".join(["text,label", *rows]))
    return path
