"""The state and interface that the scheduler's decoders share."""

from abc import ABC, abstractmethod

from transformers import PreTrainedModel

from kit.hooks.generation import GenerationState
from kit.hooks.kv_cache import PreallocatedKVCache
from kit.hooks.plan import Indices
from kit.hooks.runner import Runner


class BaseDecoder(Runner, ABC):
    """Advances the running rows by `step_count` tokens, with the hooks attached once."""

    def __init__(
        self, model: PreTrainedModel, state: GenerationState, cache: PreallocatedKVCache, step_count: int
    ) -> None:
        super().__init__(model, state.plan)
        self.state, self.cache = state, cache
        self._end_column = cache.get_seq_length() + step_count

    @abstractmethod
    def step(self, rows: list[int]) -> bool:
        """Append the tokens of one forward pass to the state, and return whether any steps are left."""

    @abstractmethod
    def select_rows(self, order: Indices) -> None:
        """Keep the rows at these indices, in this order, after the cache has been compacted to match."""
