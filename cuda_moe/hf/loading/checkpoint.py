"""What `cuda_moe.load` needs to know about a checkpoint besides its dialect."""

import math
from collections import Counter

import numpy as np
import torch

from moe_core.arrays import FLOATS, get_dtype_name
from moe_core.checkpoint.expert_tensors import match_expert_tensors
from moe_core.checkpoint.index import Tensor
from moe_core.dialects import Dialect
from moe_core.integration import source


class Checkpoint(source.Checkpoint):
    def find_dominant_dtype(self) -> torch.dtype:
        """Returns the floating-point dtype with the largest element count."""
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.dtype.name] += math.prod(tensor.shape)
        dtype: torch.dtype = getattr(torch, max(FLOATS, key=counts.__getitem__))
        return dtype

    def get_tensors_as_loaded(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns the index with the dtypes that the tensors have in a resident `dtype` model."""
        uncast = {} if self.has_upstream_layout else match_expert_tensors(self.tensors)
        target = np.dtype(get_dtype_name(dtype))
        return self.tensors | {
            name: tensor._replace(dtype=target)
            for name, tensor in self.tensors.items()
            if tensor.dtype != target and tensor.dtype.name in FLOATS and name not in uncast
        }

    @property
    def has_upstream_layout(self) -> bool:
        return self.quantization_method == Dialect.name and not self.is_mlx
