"""Makes `Projection` and `Experts` modules, so that their owner saves, loads and moves them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn


def apply_without_cast(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Only moves the tensor if `function` would cast it: rounding scales changes the model."""
    result = function(tensor)
    return result if result.dtype == tensor.dtype else tensor.to(result.device)


class WeightsModule(nn.Module):
    """A leaf module whose state dict is its `arrays`.

    They are not registered as buffers: libraries replace those directly, which would leave the
    addresses in `descriptor` stale.
    """

    def to(self: Any, device: torch.device | str | int) -> Any:  # type: ignore[override]
        """Returns a copy on `device`. Unlike `nn.Module.to`, it does not change `self`."""
        return self.from_weights(self, lambda tensor: tensor.to(device))

    def _replace_tensors(self: Any, convert: Callable[[Tensor], Tensor]) -> None:
        state = vars(self.from_weights(self, convert))
        module_state = vars(nn.Module())  # Such as hooks, which must survive.
        vars(self).update({name: state[name] for name in state.keys() - module_state.keys()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._replace_tensors(partial(apply_without_cast, fn))
        return self

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self.arrays.items():
            destination[prefix + name] = tensor.contiguous()  # safetensors rejects strided views.

    def _load_from_state_dict(
        self: Any,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        tensors = {prefix + name: tensor for name, tensor in self.arrays.items()}
        missing_keys += [key for key in tensors if key not in state_dict]
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in tensors]
        sources = {key: state_dict[key] for key in tensors if key in state_dict}
        if errors := [
            f"size mismatch for {key}: {tuple(source.shape)} in the checkpoint, "
            f"{tuple(tensors[key].shape)} in the model."
            for key, source in sources.items()
            if source.shape != tensors[key].shape
        ]:
            error_msgs += errors
            return
        should_assign = local_metadata.get("assign_to_params_buffers", False)
        if should_assign or any(s.dtype != tensors[key].dtype for key, s in sources.items()):
            replacements = {
                id(tensors[key]): s if should_assign else s.to(tensors[key].device, copy=True)
                for key, s in sources.items()
            }
            self._replace_tensors(lambda tensor: replacements.get(id(tensor), tensor))
        else:  # In place, so that captured CUDA graphs stay valid.
            for key, source in sources.items():
                tensors[key].copy_(source.detach())
