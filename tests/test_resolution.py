import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbloader import ResolutionScheduler


def create_scheduler(scale):
    scheduler = ResolutionScheduler(epochs=2, scales=[scale])
    scheduler.set_epoch(0)
    return scheduler


def test_default_schedule():
    assert ResolutionScheduler(epochs=10).scales == (0.5,) * 3 + (0.75,) * 4 + (1,) * 3
    assert [ResolutionScheduler(epochs=n).scales for n in (1, 2)] == [(1,), (0.75, 1)]


@given(st.integers(1, 300), st.floats(0.01, 1))
def test_scales_never_decrease_and_end_at_full_resolution(epochs, full_fraction):
    scales = ResolutionScheduler(epochs=epochs, full_fraction=full_fraction).scales
    assert (len(scales), scales[-1]) == (epochs, 1)
    assert list(scales) == sorted(scales)
    assert -1e-6 <= scales.count(1) - full_fraction * epochs < 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_resizing_keeps_dtype_layout_and_content(dtype, memory_format):
    images = (torch.arange(32) * 4).expand(2, 3, 64, 32).to(dtype, memory_format=memory_format)
    with torch.autocast("cpu"):
        resized = create_scheduler(0.5).resize_images(images)
    assert (resized.shape, resized.dtype) == ((2, 3, 32, 16), dtype)
    assert resized.is_contiguous(memory_format=memory_format)
    assert resized[0, 0, 5, 1:-1].tolist() == list(range(10, 120, 8))


def test_fine_patterns_do_not_alias():
    stripes = (torch.arange(64) % 4 == 0).float().expand(1, 1, 64, 64)
    resized = create_scheduler(0.25).resize_images(stripes)
    torch.testing.assert_close(resized[..., 1:-1], torch.full((1, 1, 16, 14), 0.25))


@pytest.mark.parametrize("scale", [0.25, 0.4, 0.5, 0.75])
def test_every_pixel_affects_the_result(scale):
    images = torch.rand(1, 1, 32, 32, requires_grad=True)
    create_scheduler(scale).resize_images(images).sum().backward()
    assert images.grad.min() > 0


def test_full_resolution_returns_the_same_tensor():
    scheduler, images = ResolutionScheduler(epochs=4), torch.zeros(1, 3, 33, 33)
    assert scheduler.resize_images(images) is images
    scheduler.set_epoch(3)
    assert scheduler.resize_images(images) is images


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ResolutionScheduler(epochs=0), "epochs must be"),
        (lambda: ResolutionScheduler(epochs=4, scales=[2]), "scales must be"),
        (lambda: ResolutionScheduler(epochs=4, full_fraction=0), "full_fraction"),
        (lambda: ResolutionScheduler(epochs=4).set_epoch(4), "from 0 to 3"),
        (lambda: create_scheduler(0.5).resize_images(torch.zeros(2, 32, 32, 3)), "NHWC"),
        (lambda: create_scheduler(0.5).resize_images(torch.zeros(2, 1, 8, 8).long()), "label map"),
    ],
)
def test_invalid_arguments_raise(action, message):
    with pytest.raises(ValueError, match=message):
        action()
