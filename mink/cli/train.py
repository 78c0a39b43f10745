"""`mink train`: train a network, save it, and score the saved file."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial

from hydra.core.hydra_config import HydraConfig

from mink.cli.launch import launch
from mink.cli.messages import errors_only, in_terminal, log_file
from mink.cli.plugins import import_plugins
from mink.cli.scores import report_scores
from mink.cli.train_settings import TrainSettings
from mink.inference import load_model, save_model
from mink.training.fit import Training
from mink.training.processes import Processes, run_in_processes
from mink.training.resuming import Start, claimed, continues
from mink.training.stopping import Stop

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    launch("train", list(_with_requeueing(arguments)), TrainSettings, train)


def _with_requeueing(arguments: list[str]) -> Iterator[str]:
    """Hydra's defaults list cannot make one group follow the choice of launcher."""
    for argument in arguments:
        if argument.startswith("hydra/launcher=submitit_"):
            yield argument.replace("hydra/launcher", "hydra/requeue")
        yield argument


def train(settings: TrainSettings) -> None:
    settings.check_overrides(HydraConfig.get().overrides.task)
    run_in_processes(partial(_in_each_process, settings), settings.trainer.devices, settings.engine.choose_device())


def _in_each_process(settings: TrainSettings, processes: Processes) -> None:
    # Lightning announces hardware and tips at this level.
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # The default has the time in it, which need not be the same in all.
    settings = replace(settings, output_dir=processes.gather(settings.output_dir)[0])
    with in_terminal(), ExitStack() as stack:
        if not processes.is_first:
            stack.enter_context(errors_only())
        with processes.together():
            import_plugins(settings.plugins)
            if processes.is_first:
                continues(settings.folder, settings.resume)
        settings, training = settings.prepare(processes)
        # All that can be checked has been, so a mistake leaves no folder in the way of the next try.
        stop = Stop()
        stack.enter_context(stop.listening(partial(processes.gather, None)))
        with processes.together():
            start = _open_folder(settings, training, stack) if processes.is_first else Start()
        _train_and_score(settings, training, processes.gather(start)[0], stop)


def _open_folder(settings: TrainSettings, training: Training, stack: ExitStack) -> Start:
    folder, config = settings.folder, asdict(settings)
    start = stack.enter_context(claimed(folder, config, training.identity))
    stack.enter_context(log_file(folder.log))
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in training.module.parameters()]
    total, frozen = sum(size for size, _ in sizes), sum(size for size, learns in sizes if not learns)
    facts = [f"{total:,} parameters" + (f", {frozen:,} of them frozen" if frozen else "")]
    facts += [f"{training.processes.count} processes"] if training.processes.count > 1 else []
    facts += [f"resuming after step {start.step}"] if start.step else []
    logger.info(f"{'; '.join(facts)}; writing to {folder.path}")
    stack.enter_context(training.dashboards.opened(folder, config, training.model.classes, start.step))
    return start


def _train_and_score(settings: TrainSettings, training: Training, start: Start, stop: Stop) -> None:
    folder, processes = settings.folder, training.processes
    model = None if start.only_model else training.fit(folder, stop, resume=start.step > 0)
    with stop.at_once():
        with processes.together():
            if model is not None and processes.is_first:
                save_model(model, folder.model)
        # Scoring the file, not the network in memory, shows that it holds all that evaluation needs.
        with processes.together():
            saved = load_model(folder.model)
        saved.network.to(training.device)
        evaluation = replace(
            training.scorer.evaluation, predictions=folder.predictions, predict_all=settings.predictions
        )
        scores = replace(training.scorer, evaluation=evaluation)(saved, settings.trainer.max_steps)
    if processes.is_first:
        record = settings.record(training.device, evaluation.backend)
        report_scores(scores, training.scorer.scenes.split, record, folder)
