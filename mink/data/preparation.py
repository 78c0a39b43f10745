"""Filling the cache, in parallel. Each scene is stored whole or not at all, so it can be stopped at any moment."""

import logging
import signal
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial

from mink.data.cache import Cache, Entry
from mink.data.datasets import Scene
from mink.errors import InputError, MinkError, MinkWarning
from mink.progress import ProgressBar

logger = logging.getLogger(__name__)

# No scene takes this long to write, so an older partial file is one that a killed process left.
_ABANDONED_SECONDS = 3600


def prepare(cache: Cache, scenes: Sequence[Scene], *, workers: int) -> Generator[Entry | InputError, None, None]:
    """For each scene in order, its entry or what is wrong with its files. Only absent and outdated ones are read.

    The readers' warnings are given each time, from the cache too.
    """
    known = [_look_up(cache, scene) for scene in scenes]
    absent = [scene for scene, entry in zip(scenes, known, strict=True) if entry is None]
    if absent:
        logger.info(f"Reading {len(absent):,} of {len(scenes):,} scenes into the cache, {cache.folder}")
        for path in cache.folder.glob(".*.partial"):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
    with _stored(cache, absent, workers) as stored, ProgressBar(visible=bool(absent)) as bar:
        done = 0
        for entry in known:
            if entry is None:
                bar("Reading", done, len(absent))
                entry, done = next(stored), done + 1
            for message in entry.warnings if isinstance(entry, Entry) else ():
                warnings.warn(message, MinkWarning, stacklevel=2)
            yield entry


def _look_up(cache: Cache, scene: Scene) -> Entry | InputError | None:
    try:
        return cache.entry(scene)
    except InputError as error:
        return error


def _store(cache: Cache, scene: Scene) -> Entry | InputError:
    try:
        return cache.store(scene)
    except InputError as error:
        return error


@contextmanager
def _stored(cache: Cache, scenes: Sequence[Scene], workers: int) -> Iterator[Iterator[Entry | InputError]]:
    if min(workers, len(scenes)) < 2:
        yield map(partial(_store, cache), scenes)
        return
    # Ctrl-C reaches the whole process group. This process alone answers it.
    pool = ProcessPoolExecutor(
        min(workers, len(scenes)), initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    )
    try:
        yield pool.map(partial(_store, cache), scenes)
    except BrokenProcessPool:
        raise MinkError(
            "A process died while it read a scene, probably of too little memory. Lower data.workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
