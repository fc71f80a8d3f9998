"""A Trainer's loss by example: weighted for training, recorded, and as a rule's score."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer

from sbloader.integrations.transformers._collation import Inputs
from sbloader.integrations.transformers._layout import BatchLayout
from sbloader.integrations.transformers._run import TrainingRun
from sbloader.integrations.transformers._tracing import LossTracer, Weighting
from sbloader.torch import logit_gradient_norm

type ExampleLossFunction = Callable[[nn.Module, Inputs], Tensor]


class _SplitLoss(NamedTuple):
    result: Any
    """What `compute_loss` returned."""
    example_losses: Tensor
    divisors: Tensor | None
    """Each example's part of the loss's divisor; None if all are equal."""


class TrainerLoss:
    """Calls the `compute_loss` of the trainer's class, or the user's `compute_example_losses`.

    Args:
        trainer: The trainer.
        compute_example_losses: Its method of that name.
        is_custom: Whether that method is overridden.
    """

    def __init__(
        self, trainer: Trainer, compute_example_losses: ExampleLossFunction, is_custom: bool
    ) -> None:
        self.run: TrainingRun | None = None
        self._trainer = trainer
        self._compute_example_losses, self._is_custom = compute_example_losses, is_custom
        self._tracer: LossTracer | None = None
        self.is_causal = _is_causal_model(trainer.model)
        self._active_layout: BatchLayout | None = None
        self._is_sft = any(
            base.__name__ == "SFTTrainer" and base.__module__.startswith("trl.")
            for base in type(trainer).__mro__
        )

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Stand in for the trainer's `compute_loss`. In a training step, weight and record it."""
        if return_outputs:  # an override that only trains may lack this parameter
            kwargs["return_outputs"] = True
        compute = self._bind_class_loss(model, inputs, num_items_in_batch, **kwargs)
        if self._active_layout is not None:  # called from the user's compute_example_losses
            return compute()
        is_training = model.training and torch.is_grad_enabled()
        run = self.run if is_training and self.run and self.run.batches.pending else None
        if self._is_custom:
            with _capture_outputs(model, is_enabled=return_outputs) as outputs:
                loss = self._compute_custom_loss(model, inputs, run)
            return (loss, outputs[-1] if outputs else {}) if return_outputs else loss
        if run is None:
            return compute()
        batch = run.batches.pending[0]
        with model.register_forward_hook(run.token_metrics.capture_outputs):
            split = self._split_loss(compute, inputs, batch.layout, num_items_in_batch, run)
        run.record_batch(split.example_losses, split.divisors)
        return split.result

    def compute_default_losses(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """Return the trainer's own loss for each example."""
        layout = self._active_layout or _infer_padded_layout(inputs)
        item_count = None
        if "labels" in inputs:
            counts = self._count_labels(inputs, layout)
            total = torch.tensor(layout.example_count) if counts is None else counts.sum()
            item_count = total.clamp(min=1) * self.count_averaged_ranks()
        compute = self._bind_class_loss(model, dict(inputs), item_count)
        if self._is_sft and not torch.is_grad_enabled():
            # Its compute_loss would communicate, and add the batch to the evaluation metrics.
            compute = partial(_compute_fused_loss, model, inputs)
            item_count = None
        return self._split_loss(compute, inputs, layout, item_count).example_losses

    def compute_scores(self, inputs: Inputs, layout: BatchLayout, by_gradient: bool) -> Tensor:
        """Return each example's loss, or with `by_gradient` a classifier's logit gradient norm."""
        model, labels = self._get_tracer().model, inputs.get("labels")
        has_classes = isinstance(labels, Tensor) and labels.ndim == 1
        with _capture_outputs(model, is_enabled=by_gradient and has_classes) as outputs:
            losses = self._call_example_losses(model, inputs, layout)
        logits = outputs[-1].get("logits") if outputs and isinstance(outputs[-1], Mapping) else None
        if labels is not None and logits is not None and logits.ndim == 2 and logits.shape[1] > 1:
            return logit_gradient_norm(logits.detach(), labels)
        return losses

    def count_averaged_ranks(self) -> int:
        """Return the number of ranks whose tokens `num_items_in_batch` counts."""
        args = self._trainer.args
        return args.world_size if args.average_tokens_across_devices else 1

    def _get_tracer(self) -> LossTracer:
        """Return the tracer of the trainer's model, which `model_init` replaces for each run."""
        model = self._trainer.model
        assert model is not None
        if self._tracer is None or self._tracer.model is not model:
            is_offloaded = getattr(self._trainer.args, "activation_offloading", False)
            self._tracer = LossTracer(model, is_offloaded)
        return self._tracer

    def _bind_class_loss(
        self, model: nn.Module, inputs: Inputs, item_count: Any, **kwargs: Any
    ) -> Callable[[], Any]:
        function = type(self._trainer).compute_loss
        kwargs["num_items_in_batch"] = item_count
        return partial(function, self._trainer, model, inputs, **kwargs)

    def _count_labels(self, inputs: Inputs, layout: BatchLayout) -> Tensor | None:
        if "shift_labels" in inputs:
            return layout.count_labels(inputs["shift_labels"], is_causal=False)
        return layout.count_labels(inputs.get("labels"), self.is_causal)

    def _split_loss(
        self,
        compute: Callable[[], Any],
        inputs: Inputs,
        layout: BatchLayout,
        item_count: Any,
        run: TrainingRun | None = None,
    ) -> _SplitLoss:
        """Call `compute`, with the weights of the current batch of `run` if one is given."""
        counts = self._count_labels(inputs, layout)  # first: compute_loss may pop the labels
        weighting = Weighting() if run is None else run.get_weighting(counts)
        result, (parts, terms) = self._get_tracer().trace_loss(compute, layout, weighting)
        if run is not None:
            parts = parts.detach()
        # Undo the divisor, so that an example's loss does not depend on the rest of its batch.
        if item_count is not None and not all(term.is_mean for term in terms):
            total = torch.as_tensor(item_count) / self.count_averaged_ranks()
        else:
            total = torch.tensor(layout.example_count) if counts is None else counts.sum()
        scale = total if counts is None else total.to(counts.device) / counts.clamp(min=1)
        divisors = next((term.divisors for term in terms if term.divisors is not None), counts)
        return _SplitLoss(
            result, parts * (scale.to(parts.device) if scale.ndim else scale), divisors
        )

    def _compute_custom_loss(
        self, model: nn.Module, inputs: Inputs, run: TrainingRun | None
    ) -> Tensor:
        if run is None:
            return self._compute_example_losses(model, inputs).mean()
        batch = run.batches.pending[0]
        losses = self._call_example_losses(model, inputs, batch.layout)
        run.record_batch(losses.detach(), None)
        return (
            losses if batch.weights is None else losses * batch.weights.to(losses.device)
        ).mean()

    def _call_example_losses(self, model: nn.Module, inputs: Inputs, layout: BatchLayout) -> Tensor:
        self._active_layout = layout
        try:
            losses = self._compute_example_losses(model, inputs)
        finally:
            self._active_layout = None
        shape = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        if shape != (layout.example_count,):
            raise ValueError(
                f"compute_example_losses must return a tensor of shape ({layout.example_count},), "
                f'one loss per example, but returned {shape}. Use reduction="none", and reduce '
                "each example's tokens to one value."
            )
        return losses


def _is_causal_model(model: Any) -> bool:
    """Whether the model predicts the label of the next position, so never that of the first."""
    can_generate = getattr(model, "can_generate", None)
    return can_generate is not None and can_generate() and not model.config.is_encoder_decoder


def _compute_fused_loss(model: nn.Module, inputs: Inputs) -> Tensor:
    """The negative log-likelihood from the head that TRL adds, which builds no full logits."""
    return model(**inputs, fused_lm_head=True).loss


def _infer_padded_layout(inputs: Inputs) -> BatchLayout:
    tensors = (value for value in inputs.values() if isinstance(value, Tensor) and value.ndim)
    return BatchLayout(len(next(tensors)))


@contextmanager
def _capture_outputs(model: nn.Module, is_enabled: bool) -> Iterator[list[Any]]:
    """Yield a list that receives the output of each call of `model`, if `is_enabled`."""
    outputs: list[Any] = []
    if not is_enabled:
        yield outputs
        return
    with model.register_forward_hook(lambda module, args, output: outputs.append(output)):
        yield outputs
