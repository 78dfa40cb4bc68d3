"""TRL's trainers and their configs, with our mixins. Import them from here in place of `trl`."""

try:
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "hf_samplers.trl needs TRL. Install it with `pip install trl`.", name="trl"
    ) from error

from .trainer.arguments import SortishArgumentsMixin
from .trainer.trainers import SortishTrainerMixin

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]


class SFTConfig(SortishArgumentsMixin, trl.SFTConfig):
    """TRL's `SFTConfig` with our options."""


class SFTTrainer(SortishTrainerMixin, trl.SFTTrainer):
    """TRL's `SFTTrainer`, computing each distinct token once. It takes TRL's own config too."""


class DPOConfig(SortishArgumentsMixin, trl.DPOConfig):
    """TRL's `DPOConfig` with our options."""


class DPOTrainer(SortishTrainerMixin, trl.DPOTrainer):
    """TRL's `DPOTrainer`, computing each distinct token once. It takes TRL's own config too."""


class GRPOConfig(SortishArgumentsMixin, trl.GRPOConfig):
    """TRL's `GRPOConfig` with our options."""


class GRPOTrainer(SortishTrainerMixin, trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, computing each distinct token once. It takes TRL's own config too."""


class KTOConfig(SortishArgumentsMixin, trl.KTOConfig):
    """TRL's `KTOConfig` with our options."""


class KTOTrainer(SortishTrainerMixin, trl.KTOTrainer):
    """TRL's `KTOTrainer`, computing each distinct token once. It takes TRL's own config too."""


class RewardConfig(SortishArgumentsMixin, trl.RewardConfig):
    """TRL's `RewardConfig` with our options."""


class RewardTrainer(SortishTrainerMixin, trl.RewardTrainer):
    """TRL's `RewardTrainer`, computing each distinct token once. It takes TRL's own config too."""


class RLOOConfig(SortishArgumentsMixin, trl.RLOOConfig):
    """TRL's `RLOOConfig` with our options."""


class RLOOTrainer(SortishTrainerMixin, trl.RLOOTrainer):
    """TRL's `RLOOTrainer`, computing each distinct token once. It takes TRL's own config too."""
