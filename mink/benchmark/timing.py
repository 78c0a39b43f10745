"""Timing that a noisy machine disturbs alike for every contender."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Job = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    median: float
    fastest: float
    slowest: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Timing:
        return cls(statistics.median(seconds), min(seconds), max(seconds))


class InALoop:
    """`job` as a loop runs it, where one result lives until the next replaces it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.result: object = None

    def __call__(self) -> None:
        self.result = self.job()


def time_interleaved(jobs: Mapping[str, Job], repeats: int, device: torch.device) -> dict[str, Timing]:
    """Run the jobs in turn, `repeats` times over. The caller has warmed them up."""
    rounds = [{name: time_once(job, device) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: Timing.of([seconds[name] for seconds in rounds]) for name in jobs}


def time_once(job: Job, device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    job()
    if on_gpu:
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
