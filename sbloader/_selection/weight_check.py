"""Detects a torch loop that backpropagates its losses without the importance weights."""

from sbloader._arrays import is_tensor

_MIN_BATCH_COUNT = 8
_HINT = (
    "which biases the model towards hard examples. Backpropagate the value that record returns, "
    "as in loss = loader.record(indices, losses), or multiply by loader.weights(indices)."
)


class WeightCheck:
    """Covers one epoch. A loop that reads the weights is trusted to apply them."""

    def __init__(self) -> None:
        self._were_weights_read = False
        self._was_loss_backpropagated = False
        self._watched_count = 0

    def mark_weights_read(self) -> None:
        self._were_weights_read = True

    def watch_loss(self, losses: object, weighted_loss: object) -> None:
        """Make the backward pass raise if it reaches `losses` but not through `weighted_loss`."""
        if self._were_weights_read or not (is_tensor(losses) and is_tensor(weighted_loss)):
            return
        if not weighted_loss.requires_grad:
            return
        self._watched_count += 1
        is_backpropagated = False

        def mark_backpropagated(gradient: object) -> None:
            nonlocal is_backpropagated
            self._was_loss_backpropagated = is_backpropagated = True

        def check_backpropagated(gradient: object) -> None:
            if not (is_backpropagated or self._were_weights_read):
                raise RuntimeError(f"The recorded losses were backpropagated unweighted, {_HINT}")

        weighted_loss.register_hook(mark_backpropagated)
        losses.register_hook(check_backpropagated)

    def check_epoch(self) -> None:
        """Raise if the loop computed another loss from the same outputs and used only that."""
        is_applied = self._were_weights_read or self._was_loss_backpropagated
        if self._watched_count >= _MIN_BATCH_COUNT and not is_applied:
            raise RuntimeError(f"The last epoch never used the loss that record returned, {_HINT}")
