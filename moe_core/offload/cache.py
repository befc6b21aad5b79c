"""The mapping of experts to slots, and the eviction policy."""

import numpy as np

# An expert's access frequency is the weighted sum of a fast and a slow exponential moving average.
_HALF_LIVES, _WEIGHTS = np.array([1, 32]), np.array([0.3, 0.7])
DECAYS = 0.5 ** (1 / _HALF_LIVES)
GAINS = _WEIGHTS * (1 - DECAYS)


class SlotCache:
    """Slots shared by layers that run in order. Evicts the experts whose predicted reuse is latest.

    A slot is unmapped first and mapped last, so an interrupt cannot leave a stale entry.
    """

    def __init__(self, layer_count: int, expert_count: int, slot_count: int) -> None:
        self.slot_count = slot_count
        self.expert_to_slot = np.full((layer_count, expert_count), -1, np.int32)
        self._slot_to_expert = np.full(slot_count, -1)
        self._access_frequency = np.zeros((layer_count, expert_count, len(DECAYS)))

    @property
    def cached_count(self) -> int:
        return int(np.count_nonzero(self.expert_to_slot >= 0))

    def record_access(self, layer: int, experts: np.ndarray) -> None:
        """Records that one decode step selected `experts`."""
        frequency = self._access_frequency[layer]
        frequency *= DECAYS
        frequency[experts] += GAINS

    def claim_slots(self, layer: int, count: int, busy: np.ndarray) -> np.ndarray:
        """Empties and returns `count` slots that are not in `busy`. `layer` is the running one."""
        keys = self._slot_to_expert
        distances = np.where(keys < 0, np.inf, self.predict_reuse_distances(layer, keys))
        distances[busy] = -np.inf
        slots = np.argpartition(distances, -count)[-count:]
        evicted = keys[slots]
        self.expert_to_slot.flat[evicted[evicted >= 0]] = -1
        keys[slots] = -1
        return slots

    def assign_slots(self, layer: int, experts: np.ndarray, slots: np.ndarray) -> None:
        self._slot_to_expert[slots] = layer * self.expert_to_slot.shape[1] + experts
        self.expert_to_slot[layer, experts] = slots

    def predict_reuse_distances(self, layer: int, keys: np.ndarray) -> np.ndarray:
        """Returns the tokens until each expert's next use. `keys` index `expert_to_slot.flat`."""
        layer_count, expert_count = self.expert_to_slot.shape
        averages = self._access_frequency.reshape(-1, len(DECAYS)).take(keys, axis=0)
        layer_distances = (keys // expert_count - layer - 1) % layer_count / layer_count
        return layer_distances + 1 / (averages[:, 0] + averages[:, 1] + 1e-9)
