"""Settling `minutes` into a number of steps, by timing a few."""

import math
import statistics
import time
from dataclasses import replace

import keras
import numpy as np

from roboc_keras.recipes import Settings, sizing
from roboc_keras.recipes.schedule import Schedule
from roboc_keras.runs import validation
from roboc_keras.runs.cluster import Cluster
from roboc_keras.runs.job import Job

_TIMED_SECONDS = 3.0
_COMPILATIONS_AHEAD = 3
"""The training step, the validation's attacks and the export each take about as long to compile."""
_SECONDS_PER_EPOCH = 0.1
_MARGIN = 0.95


def fitted(job: Job, cluster: Cluster, started: float, keep_width: bool) -> Settings:
    """The settings with which a run that `started` then ends on time. Timing spoils the weights of `job`."""
    steps = _affordable_steps(job, cluster, started)
    if job.settings.width and not keep_width:
        share = steps / job.schedule.total_steps
        if (width := sizing.width_for_time(job.settings.width, share)) != job.settings.width:
            job = Job(replace(job.settings, width=width), job.material, job.strategy, job.precision)
            steps = _affordable_steps(job, cluster, started)
    return replace(job.settings, total_steps=steps, epochs=job.schedule.epoch_of(steps))


def _affordable_steps(job: Job, cluster: Cluster, started: float) -> int:
    compiling, per_step = _time_training(job, cluster)

    def on_chief() -> bytes:
        assert job.settings.minutes is not None
        per_validation = _time_validation(job)
        left = 60 * job.settings.minutes - (time.monotonic() - started) - _COMPILATIONS_AHEAD * compiling

        def seconds(steps: int) -> float:
            schedule = Schedule(replace(job.settings, total_steps=steps), len(job.images))
            validations = math.ceil(steps / schedule.validation_interval) + (job.material.model is not None)
            return (
                steps * per_step
                + validations * per_validation
                + _SECONDS_PER_EPOCH * schedule.epoch_of(steps)
            )

        counts = np.unique(np.geomspace(1, max(left / per_step, 1), 4000).astype(int)).tolist()
        if not (fitting := [steps for steps in counts if seconds(steps) <= _MARGIN * left]):
            needed = job.settings.minutes + (seconds(1) / _MARGIN - left) / 60
            raise ValueError(
                f"`minutes` is too short: here one step, its validation and the export take {needed:.1f}."
            )
        return str(fitting[-1]).encode()

    return int(cluster.by_chief(on_chief))


def _time_training(job: Job, cluster: Cluster) -> tuple[float, float]:
    """The seconds that the first step takes, and the median seconds of a later one."""
    marks = [time.monotonic()]

    def after_batch(_: int, logs: object) -> None:
        marks.append(time.monotonic())
        job.trainer.stop_training = cluster.any(len(marks) > 5 and marks[-1] - marks[2] > _TIMED_SECONDS)

    batches = job.images.batches(job.settings.batch_size, job.settings.seed, 0, stop=1).repeat(100)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    job.trainer.fit(batches, shuffle=False, verbose=0, callbacks=[callback])
    durations = np.diff(marks)
    return durations[0], statistics.median(durations[2:])


def _time_validation(job: Job) -> float:
    """An estimate from forward passes, since an untrained model falls to the first attack step."""
    validator = job.validator
    batch = job.images.sample(validator.batch_size)
    validator.logits(batch)
    before = time.monotonic()
    validator.logits(batch)
    per_pass = (time.monotonic() - before) / len(batch)
    attacked = len(validator.attacked) / (4 if validator.bounded and not validator.linear_bounds else 1)
    return per_pass * (len(validator.split) + validation.PASSES_PER_ATTACKED_IMAGE * attacked)
