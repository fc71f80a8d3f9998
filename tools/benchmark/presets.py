"""What the benchmark runs: methods, workloads and presets."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from examples.settings import TEXT_DEFAULTS, Settings


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    changes: dict[str, object]
    """To the workload's settings."""
    step_fraction: float = 1
    """An epoch's steps, as a fraction of the baseline's."""


type Lengths = dict[Method, tuple[float, ...]]


@dataclass(frozen=True)
class Workload:
    name: str
    settings: Settings
    epochs: Lengths
    """The lengths at which each method runs. The baseline's must span the others' errors."""
    rates: tuple[float, ...] = ()
    """Peak learning rates to try on a validation split; none to use the settings' own."""
    tuning_epochs: tuple[float, ...] = ()
    """The baseline's lengths at which they are tried; by default its shortest and longest."""
    tunes_every_method: bool = False
    """If not, a method takes the baseline's rate for the same number of steps."""
    seed_count: int = 3


@dataclass(frozen=True)
class SharedSchedule:
    """The protocol of Jiang et al. (arXiv 1910.00762): one schedule and length for every method."""

    settings: Settings
    label_noises: tuple[float, ...] = (0.001, 0.1, 0.2)
    seed_count: int = 3
    """For clean labels. Each fraction of random labels gets one seed."""


@dataclass(frozen=True)
class Preset:
    workloads: list[Workload] = field(default_factory=list)
    shared_schedule: SharedSchedule | None = None


_SCALES = {"resolution_scales": (0.5, 0.75)}
BASELINE = Method("plain", {"rule": "plain"})  # its name in stored results
ADAPTIVE = Method("Adaptive", {"rule": "adaptive"})
PRIORITIZED = Method("Prioritized", {"rule": "prioritized"}, 1 / 2)
RESIZING = Method("resizing alone", {"rule": "plain", **_SCALES})
PRIORITIZED_RESIZING = Method("Prioritized + resizing", {"rule": "prioritized", **_SCALES}, 1 / 2)
GROUPING = Method("grouping alone", {"rule": "plain", "group_by_length": True})
ADAPTIVE_GROUPING = Method("Adaptive + grouping", {"rule": "adaptive", "group_by_length": True})
UNIFORM = Method("Uniform", {"rule": "uniform"}, 1 / 2)
SELECTIVE_BACKPROP = Method("SelectiveBackprop", {"rule": "sb"}, 1 / 3)
STALE_SB = Method("StaleSB", {"rule": "stale-sb"}, 1 / 3)
KATHAROPOULOS = Method("Katharopoulos", {"rule": "katharopoulos"}, 1 / 3)
INFOBATCH = Method("InfoBatch", {"rule": "plain"}, 0.72)
ORDER_DP = Method("OrderDP", {"rule": "plain"}, 0.3)
SHUFFLED_SCORES = Method("shuffled scores", {"rule": "plain"}, 1 / 2)
STEP_FRACTIONS = {
    method.name: method.step_fraction
    for method in list(vars().values())
    if isinstance(method, Method)
}
SHARED_SCHEDULE_METHODS = (BASELINE, SELECTIVE_BACKPROP, STALE_SB, KATHAROPOULOS)

PRESET_NAMES = ("quick", "full", "safety", "peers", "depth", "gpu", "cifar100", "svhn")
_DATASETS = {"Fashion-MNIST": "fashion-mnist", "SVHN": "svhn"}
_DATASETS |= {"CIFAR-10": "cifar10", "CIFAR-100": "cifar100"}
_MINILM = "sentence-transformers/paraphrase-MiniLM-L3-v2"
_TEXT_RATES = (1e-4, 2e-4, 4e-4)
# A method's steps, as a fraction of the longest baseline run's. Resized steps cost less, and those
# with a scoring pass more.
_STEP_BUDGETS = {ADAPTIVE: 1, PRIORITIZED: 0.5, RESIZING: 0.7, PRIORITIZED_RESIZING: 0.7}
_STEP_BUDGETS |= {SELECTIVE_BACKPROP: 0.27, STALE_SB: 0.37, KATHAROPOULOS: 0.3}
_STEP_BUDGETS |= dict.fromkeys((INFOBATCH, ORDER_DP, SHUFFLED_SCORES), 0.42)


def build_preset(name: str, root: Path) -> Preset:
    """`root` has `imagenette`, `sst2`, and the other datasets under the trainers' names."""
    datasets = {
        title: Settings(dataset=dataset, data=str(root / dataset), model="cnn-small")
        for title, dataset in _DATASETS.items()
    }
    fashion, svhn, cifar10, cifar100 = datasets.values()
    datasets["Imagenette"] = Settings("folder", str(root / "imagenette"), image_size=64)
    text = Settings("text", str(root / "sst2"), length=64, model=_MINILM, **TEXT_DEFAULTS)
    if name == "quick":
        return build_own_data_preset(Settings(model="cnn-small"), (2, 4, 8), "synthetic")
    if name == "full":
        return _build_full_preset(datasets, text)
    if name == "safety":
        return _build_safety_preset(fashion, svhn, cifar10, text)
    if name == "peers":
        return _build_peers_preset(fashion)
    if name == "depth":
        return _build_depth_preset(replace(cifar10, model="cnn"))
    if name == "gpu":
        return _build_gpu_preset(cifar10, cifar100)
    # The experiments of Jiang et al., on Wide ResNets.
    data, model, epochs = (
        (cifar100, "wrn-28-10", 200) if name == "cifar100" else (svhn, "wrn-16-8", 80)
    )
    wide = replace(data, model=model, shift=4, epochs=epochs, lr=0.1, lr_schedule="steps")
    return Preset(shared_schedule=SharedSchedule(wide))


def _match_steps(method: Method, *baseline_epochs: float) -> tuple[float, ...]:
    return tuple(round(epochs / method.step_fraction, 2) for epochs in baseline_epochs)


def build_own_data_preset(
    settings: Settings, budgets: tuple[float, ...], name: str = "your data"
) -> Preset:
    epochs = {BASELINE: (budgets[0] / 2, *budgets, budgets[-1] * 2)}
    epochs |= {
        method: _match_steps(method, *budgets) for method in (ADAPTIVE, PRIORITIZED, STALE_SB)
    }
    rates = (settings.lr / 2, settings.lr, settings.lr * 2)
    return Preset([Workload(name, settings, epochs, rates, tunes_every_method=True)])


def _choose_lengths(longest: int, *others: Method) -> Lengths:
    """Each method runs for about half of the longest baseline run's time."""
    epochs: Lengths = {BASELINE: (longest / 4, longest / 2, longest)}
    for method in (PRIORITIZED, RESIZING, PRIORITIZED_RESIZING, *others):
        epochs[method] = (round(longest * _STEP_BUDGETS[method] / method.step_fraction),)
    return epochs


def _build_full_preset(datasets: dict[str, Settings], text: Settings) -> Preset:
    def build_workload(name: str, longest: int, *others: Method, **changes: Any) -> Workload:
        settings, epochs = replace(datasets[name], **changes), _choose_lengths(longest, *others)
        rates = (0.1, 0.2, 0.4) if settings.model == "cnn-pooled" else (0.05, 0.1, 0.2)
        return Workload(name, settings, epochs, rates, tuning_epochs=(longest * 0.4,))

    peers = (SELECTIVE_BACKPROP, STALE_SB, KATHAROPOULOS, INFOBATCH, ORDER_DP, SHUFFLED_SCORES)
    fitted = replace(datasets["CIFAR-10"], model="cnn", shift=0, flip=False, max_examples=15_000)
    on_text: Lengths = {BASELINE: (0.5, 1, 2), GROUPING: (2,), ADAPTIVE_GROUPING: (2,)}
    text = replace(text, batch_size=32, max_examples=4096)
    return Preset(
        [
            build_workload("Fashion-MNIST", 12, ADAPTIVE),
            build_workload("SVHN", 12, ADAPTIVE, *peers),
            build_workload("CIFAR-10", 10, *peers, model="cnn-pooled"),
            build_workload("CIFAR-100", 10, *peers, model="cnn-pooled"),
            build_workload("Imagenette", 20, model="cnn-pooled", batch_size=64, shift=4),
            Workload("MiniLM on SST-2", text, on_text, _TEXT_RATES, tuning_epochs=(0.5,)),
            Workload("CIFAR-10, fitted", fitted, {BASELINE: (12, 24), ADAPTIVE: (24,)}),
        ]
    )


def _build_safety_preset(
    fashion: Settings, svhn: Settings, cifar10: Settings, text: Settings
) -> Preset:
    """Adaptive beside the baseline, with the same epochs and the baseline's learning rate."""

    def build_workload(name: str, settings: Settings, *rates: float) -> Workload:
        epochs: Lengths = dict.fromkeys((BASELINE, ADAPTIVE), (1, 3, 12))
        seed_count = 8 if settings.label_noise or settings.imbalance > 1 else 3
        return Workload(name, settings, epochs, rates, tuning_epochs=(6,), seed_count=seed_count)

    def build_regression_test(name: str, settings: Settings, epochs: float) -> Workload:
        lengths: Lengths = {BASELINE: (epochs / 2, epochs)}
        lengths |= dict.fromkeys((ADAPTIVE, PRIORITIZED), (epochs,))
        return Workload(name, settings, lengths, seed_count=20)

    def build_short_runs(name: str, settings: Settings) -> Workload:
        """The full preset has their 12-epoch runs."""
        epochs: Lengths = dict.fromkeys((BASELINE, ADAPTIVE), (1, 3))
        return Workload(f"CNN on {name}", replace(settings, width=8, lr=0.15), epochs)

    mlp = replace(fashion, model="mlp", width=128, shift=0, flip=False)
    adamw, sgd_rates = replace(mlp, optimizer="adamw", weight_decay=0.05), (0.02, 0.06, 0.2)
    text = replace(text, group_by_length=True, batch_size=64, max_examples=640)
    fitted = Settings(dataset="synthetic-fitted", model="cnn-small", lr=0.2)
    rare = Settings(dataset="synthetic-rare", model="mlp", width=32, shift=0, lr=0.1)
    return Preset(
        [
            build_regression_test("almost perfectly fitted", fitted, 12),
            build_regression_test("BatchNorm at 100:1", rare, 6),
            build_workload("20% random labels", replace(mlp, label_noise=0.2), *sgd_rates),
            build_workload("label smoothing", replace(mlp, label_smoothing=0.1), *sgd_rates),
            build_workload("mixup", replace(mlp, mixup=0.2), *sgd_rates),
            build_workload("100:1 imbalance", replace(mlp, imbalance=100), *sgd_rates),
            build_workload("squared loss", replace(adamw, loss="squared"), 0.001, 0.003, 0.01),
            build_workload("absolute loss", replace(adamw, loss="absolute"), 0.001, 0.003, 0.01),
            build_workload("AdamW", adamw, 0.001, 0.003, 0.01),
            build_short_runs("Fashion-MNIST", fashion),
            build_short_runs("SVHN", svhn),
            build_short_runs("CIFAR-10", cifar10),
            replace(build_workload("MiniLM on SST-2", text, *_TEXT_RATES), tuning_epochs=(3,)),
        ]
    )


def _build_peers_preset(fashion: Settings) -> Preset:
    rates = (0.07, 0.15, 0.3)
    on_fashion: Lengths = {
        BASELINE: (2, 3, 5, 10, 17, 28),
        UNIFORM: (6, 10, 20),
        SELECTIVE_BACKPROP: (5, 8.33, 16.67),
        STALE_SB: (7.5, 12.5, 25),
        KATHAROPOULOS: (5.45, 9.09, 18.18),
        INFOBATCH: (4, 7, 14),
    }
    return Preset(
        [Workload("Fashion-MNIST", fashion, on_fashion, rates, (3, 28), tunes_every_method=True)],
        SharedSchedule(replace(fashion, width=8, epochs=20, lr=0.1, lr_schedule="steps")),
    )


def _build_gpu_preset(cifar10: Settings, cifar100: Settings) -> Preset:
    def build_workload(name: str, data: Settings) -> Workload:
        settings = replace(data, model="resnet18", shift=4, batch_size=1024, device="cuda")
        epochs = _choose_lengths(32, ADAPTIVE)
        return Workload(name, settings, epochs, (0.3, 0.6, 1.2), tuning_epochs=(13,))

    return Preset([build_workload("CIFAR-10", cifar10), build_workload("CIFAR-100", cifar100)])


def _build_depth_preset(cifar10: Settings) -> Preset:
    def build_method(name: str, **changes: object) -> Method:
        return Method(name, {"rule": "plain", **changes})

    def build_skipping_methods(
        shallow_model: str, skip: tuple[str, ...], *lengths: float
    ) -> Lengths:
        methods = (
            build_method("shallow alone", model=shallow_model),
            build_method("alternate", skip=skip, depth_schedule="alternate"),
            build_method("shallow_first", skip=skip),
            build_method("shallow_first, share 0.75", skip=skip, depth_share=0.75),
        )
        return {method: (epochs,) for method, epochs in zip(methods, lengths, strict=True)}

    # Narrow, so that the shallow model runs out of capacity first.
    narrow = replace(cifar10, model="resnet20", width=8, stem_stride=2)
    blocks = tuple(f"layer{stage}.{block}" for stage in "123" for block in "12")
    on_narrow = build_skipping_methods("resnet8", blocks, 15, 10, 10, 12) | {BASELINE: (7.5, 10)}
    on_cnn = build_skipping_methods("cnn-shallow", ("block1", "block2"), 10, 7, 7, 8)
    # ResNet-16 is ResNet-14 grown by one block. As in the paper, both train for as many epochs.
    resnet = replace(cifar10, model="resnet16", stem_stride=2, lr=0.3)
    shallow = build_method("ResNet-8 alone", model="resnet8")
    on_resnet: Lengths = {
        BASELINE: (3, 4),
        shallow: (6,),
        build_method("grow", model="resnet14", grow=1): (4,),
    }
    deep = replace(narrow, model="resnet26", image_size=16)
    by_level = tuple(f"layer{stage}.{block}" for block in "123" for stage in "123")
    growth = build_method(
        "gradual growth", skip=by_level, depth_schedule="gradual", depth_share=0.6
    )
    on_deep: Lengths = {BASELINE: (12, 24), growth: (24,), shallow: (40,)}
    return Preset(
        [
            Workload("CIFAR-10, ResNet-26", deep, on_deep, seed_count=2),
            Workload("CIFAR-10, narrow ResNet-20", narrow, on_narrow),
            Workload("CIFAR-10, CNN", cifar10, on_cnn | {BASELINE: (5, 9)}),
            Workload("CIFAR-10, ResNet-16", resnet, on_resnet),
        ]
    )
