"""The `trainer` section of a config. Its defaults are in `configs/trainer/`."""

from dataclasses import dataclass

from mink.errors import check_number, choose

PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}


@dataclass
class TrainerSettings:
    max_steps: int
    precision: str
    accumulate: int
    recompute: bool
    ema_decay: float | None
    devices: int | None
    sync_batchnorm: bool
    log_every: int
    checkpoint_every: int
    validate_every: int | None
    overfit: bool
    profile: bool

    def __post_init__(self) -> None:
        choose(PRECISIONS, self.precision, "trainer.precision")
        for name in ("max_steps", "accumulate", "devices", "log_every", "checkpoint_every", "validate_every"):
            if (count := getattr(self, name)) is not None:
                check_number(f"trainer.{name}", count, minimum=1, whole=True)
        if self.ema_decay is not None:
            check_number("trainer.ema_decay", self.ema_decay, minimum=0, maximum=1)

    def validates_at(self, step: int) -> bool:
        """Not at the last step, whose weights are scored from the model file."""
        return self.validate_every is not None and step % self.validate_every == 0 and 0 < step < self.max_steps
