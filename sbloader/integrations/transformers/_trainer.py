"""The Trainer's methods that selection overrides."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from sbloader import Katharopoulos, Rule
from sbloader.integrations.transformers._batches import TrainBatches
from sbloader.integrations.transformers._checkpoint import load_state, save_state
from sbloader.integrations.transformers._collation import Collator, Inputs
from sbloader.integrations.transformers._display import decode_example
from sbloader.integrations.transformers._loss import TrainerLoss
from sbloader.integrations.transformers._run import RunCallback, TrainingRun, is_training_log
from sbloader.integrations.transformers._unprepare import unprepare_loader
from sbloader.torch import SelectiveLoader

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object  # the Trainer class follows the mixin in the user's bases


class SelectiveTrainerMixin(_Base):
    """Adds selection to a Trainer class: `class Mine(SelectiveTrainerMixin, SFTTrainer)`.

    Takes the Trainer's arguments and `rule=`. The loss stays the Trainer's own, with each
    example's part multiplied by its weight. A loss that is not a sum over examples raises, and
    needs `compute_example_losses`. Once training has started, `selective_loader` is the
    SelectiveLoader.
    """

    def __init__(self, *args: Any, rule: Rule | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1 or self.args.n_gpu > 1:
            raise ValueError(
                "Selection needs one process per batch, so it supports neither DataParallel nor "
                "tensor, context or sequence parallelism. Launch one process per GPU with torchrun."
            )
        self.rule = rule
        self.selective_loader: SelectiveLoader[Any] | None = None
        self._resumed_checkpoint: str | None = None
        default = SelectiveTrainerMixin.compute_example_losses
        is_custom = type(self).compute_example_losses is not default
        if is_custom:
            self.loss_is_scaled_for_ga = False
        self._selection_loss = TrainerLoss(self, self.compute_example_losses, is_custom)
        # An instance attribute precedes every class, so this wraps a subclass's override too.
        self.compute_loss = self._selection_loss.compute_loss  # type: ignore[method-assign]
        self.callback_handler.callbacks.insert(0, RunCallback(self._get_selection_run))

    def compute_example_losses(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """Return one loss per example of the batch `inputs`, as a tensor of shape (batch size,).

        Override it for a loss that cannot be weighted automatically. Training then minimises the
        weighted mean of the result, evaluation reports its mean, and rules score with it. The
        default splits the Trainer's own loss: a sequence's loss is the mean over its labels.
        """
        return self._selection_loss.compute_default_losses(model, inputs)

    def get_train_dataloader(self) -> Any:
        """Return a new loader. That of a run, `selective_loader`, is not affected."""
        dataloader, collator, shard, lengths = unprepare_loader(
            super().get_train_dataloader(), self.rule, self.accelerator.num_processes
        )
        loader = SelectiveLoader(
            dataloader,
            self.rule,
            model=self.model,
            score=partial(self._score_batch, collator),
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            shard=shard,
            lengths=lengths,
        )
        if hasattr(self.processing_class, "decode") and loader.dataset_size is not None:
            loader.show_example = partial(decode_example, loader.dataset, self.processing_class)
        return TrainBatches(loader, collator, self.accelerator, lengths is not None)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        directory = resume_from_checkpoint
        if directory is True:
            directory = get_last_checkpoint(self.args.output_dir)
        self._resumed_checkpoint = directory or None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._selection_loss.run = None

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Start a run with `dataloader`. Its state comes first, since it can change its length."""
        batches = dataloader
        if not isinstance(batches, TrainBatches):
            raise TypeError(
                f"{type(self).__name__}.get_train_dataloader bypasses selection. Put "
                "SelectiveTrainerMixin before the class that overrides it: "
                "class Mine(SelectiveTrainerMixin, MyTrainer)."
            )
        loader = batches.loader
        if self._resumed_checkpoint is not None:
            load_state(loader, args, self._resumed_checkpoint)
        values = super().set_initial_training_values(args, dataloader)
        if loader.step_count is not None:
            _, updates_per_epoch, *_, max_steps = values
            loader.check_run_length(max_steps / updates_per_epoch)
        mean_label_count = None
        if batches.is_length_grouped:
            mean_label_count = batches.estimate_label_count(self._selection_loss.is_causal)
        self.selective_loader = loader
        self._selection_loss.run = TrainingRun(batches, self.accelerator, mean_label_count)
        return values

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The restored loader is already past those batches."""
        return dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """With length grouping, divide by the tokens of an average step and not of this one."""
        samples, item_count = super().get_batch_samples(*args, **kwargs)
        run = self._get_selection_run()
        if run and run.mean_label_count and isinstance(item_count, Tensor):
            example_count = sum(len(batch.indices) for batch in run.batches.pending)
            example_count *= self._selection_loss.count_averaged_ranks()
            total = run.mean_label_count * example_count
            item_count = torch.full_like(item_count, total, dtype=torch.float32)
        return samples, item_count

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if run := self._get_selection_run():
            return run.loss_correction.correct_loss(loss, self.accelerator.sync_gradients)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if (run := self._get_selection_run()) and is_training_log(logs):
            run.add_selection_logs(logs)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        # on_save is too late: by then older checkpoints are deleted, and this one is uploading.
        run = self._get_selection_run()
        if run and _internal_call and output_dir and not self.args.save_only_model:
            save_state(run.batches.loader, self.args, output_dir)

    def _get_selection_run(self) -> TrainingRun | None:
        return self._selection_loss.run

    def _score_batch(self, collator: Collator, model: nn.Module, batch: Any) -> Tensor:
        assert self.selective_loader is not None
        inputs, layout = collator.unpack_batch(batch)
        by_gradient = isinstance(self.selective_loader.rule, Katharopoulos)
        with self.compute_loss_context_manager():
            inputs = self._prepare_inputs(inputs)
            return self._selection_loss.compute_scores(inputs, layout, by_gradient)


class SelectiveTrainer(SelectiveTrainerMixin, Trainer):
    """A `Trainer` that trains on the examples that `rule` (by default `Adaptive()`) selects."""
