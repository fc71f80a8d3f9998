"""Predictor-corrector training: a shallow and a deep model that share their weights."""

import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Self

from torch import nn

from sbloader.torch._depth.blocks import Block, find_blocks
from sbloader.torch._depth.bypass import Bypass
from sbloader.torch._depth.growth import PredictorCorrector, build_corrector
from sbloader.torch._depth.optimizer_state import OptimizerStateInitializer
from sbloader.torch._depth.phases import Phase, Schedule, build_phases
from sbloader.torch._depth.wrappers import unwrap_model


class DepthScheduler:
    """Runs `model` without the blocks in `skip` for some epochs, and at full depth for the rest.

    Call `set_epoch(epoch)` before each epoch, and keep using `model` with one optimizer. The
    phase depends only on the epoch, so there is no state to checkpoint. It applies in eval mode
    too, so validation measures the model being trained. Until the first call no block is skipped.

    Args:
        model: The deep model, or corrector.
        skip: Blocks, or their names, whose output has the shape of their input.
        epochs: The number of epochs in the run.
        schedule: "shallow_first", or "alternate" for evenly interleaved phases.
        share: The fraction of epochs without the blocks. The last epoch always has them.
    """

    def __init__(
        self,
        model: nn.Module,
        skip: Block | Iterable[Block],
        *,
        epochs: int,
        schedule: Schedule = "shallow_first",
        share: float = 0.5,
    ) -> None:
        corrector = unwrap_model(model)
        self._initialize(model, corrector, build_phases(epochs, schedule, share))
        blocks = find_blocks(corrector, skip)
        module_ids = [id(module) for _, module in corrector.named_modules(remove_duplicate=False)]
        for name, block in blocks.items():
            if module_ids.count(id(block)) > 1:
                raise ValueError(
                    f"Block {name!r} is registered under several names in the model, and would be "
                    "skipped under all of them. Choose a block that appears once."
                )
        # Only the outermost: a block inside a skipped one never runs.
        self._bypasses = [
            Bypass(name, block)
            for name, block in blocks.items()
            if not any(name.startswith(f"{other}.") for other in blocks)
        ]

    def _initialize(
        self, model: nn.Module, corrector: nn.Module, phases: tuple[Phase, ...]
    ) -> None:
        self.model, self.corrector, self.phases = model, corrector, phases
        self.phase: Phase = "corrector"
        self._bypasses = []
        self._epoch: int | None = None
        self._state_initializer: OptimizerStateInitializer | None = None
        self._is_detached = False

    @classmethod
    def grow(
        cls,
        predictor: nn.Module,
        *,
        input: Block | Iterable[Block],
        block: Block,
        copies: int,
        epochs: int,
        schedule: Schedule = "alternate",
        share: float = 0.5,
    ) -> Self:
        """The method of arXiv 1803.05779, starting from the shallow model.

        The corrector gets its own copy of the `input` modules and `copies` more copies of
        `block`, just below it; it shares the rest with the predictor. Train `.model`, with an
        optimizer of `.model.parameters()`. The result is `.corrector`.
        """
        phases = build_phases(epochs, schedule, share)
        corrector = build_corrector(predictor, input, block, copies)
        scheduler = cls.__new__(cls)
        scheduler._initialize(PredictorCorrector(predictor, corrector), corrector, phases)
        return scheduler

    @property
    def predictor(self) -> nn.Module:
        """The shallow model that was given to `grow`."""
        if not isinstance(self.model, PredictorCorrector):
            raise AttributeError("Only DepthScheduler.grow has a separate predictor.")
        return self.model.predictor

    def set_epoch(self, epoch: int) -> None:
        """Enter the phase of `epoch`, counted from 0."""
        if self._is_detached:
            raise RuntimeError("This DepthScheduler was detached. Build a new one.")
        if not isinstance(epoch, Integral) or not 0 <= epoch < len(self.phases):
            raise ValueError(
                f"Epoch {epoch!r} is out of range: count from 0 to {len(self.phases) - 1}, or "
                "build the DepthScheduler with more epochs."
            )
        if epoch == self._epoch:
            return
        self._enter_phase(self.phases[epoch])
        self._epoch = epoch
        if self._is_in_first_phase() and (modules := self._get_inactive_modules()):
            self._state_initializer = OptimizerStateInitializer(modules)

    def detach(self) -> nn.Module:
        """Stop scheduling, and return the corrector without any reference to sbloader."""
        if self.phase == "predictor" and self._is_in_first_phase():
            warnings.warn(
                f"DepthScheduler was detached in epoch {self._epoch}, before the first corrector "
                f"epoch ({self.phases.index('corrector')}), so the returned model has untrained "
                'blocks. Stop early only when phase == "corrector".',
                stacklevel=2,
            )
        self._enter_phase("corrector")
        self._is_detached = True
        return self.corrector

    def _is_in_first_phase(self) -> bool:
        return self._epoch is not None and len(set(self.phases[: self._epoch + 1])) == 1

    def _get_inactive_modules(self) -> list[nn.Module]:
        """Return the modules that the current phase does not run."""
        is_predictor = self.phase == "predictor"
        if not isinstance(self.model, PredictorCorrector):
            return [bypass.block for bypass in self._bypasses if is_predictor]
        active = set((self.predictor if is_predictor else self.corrector).parameters())
        return [module for module in self.model.modules() if active.isdisjoint(module.parameters())]

    def _enter_phase(self, phase: Phase) -> None:
        if self._state_initializer:
            self._state_initializer.remove()
        if phase == self.phase:
            return
        is_predictor = phase == "predictor"
        for bypass in self._bypasses:
            if is_predictor and isinstance(bypass.block.forward, Bypass):
                raise RuntimeError(
                    f"Another DepthScheduler is skipping block {bypass.name!r}. Call its detach()."
                )
        self.phase = phase
        for bypass in self._bypasses:
            if is_predictor:
                bypass.install()
            else:
                bypass.remove()
        if isinstance(self.model, PredictorCorrector):
            self.model.is_predictor_active = is_predictor
        # After validation, FSDP2 may still expose unsharded copies of the optimizer's parameters.
        for module in self.model.modules():
            if reshard := getattr(module, "reshard", None):
                reshard()
        for module in self._get_inactive_modules():
            # With zero gradients, momentum and weight decay would still update the parameters.
            module.zero_grad(set_to_none=True)
