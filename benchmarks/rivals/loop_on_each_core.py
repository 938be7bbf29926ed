"""The plain loop on every core at once. Its arguments are the folders of some tasks.

Virtual cores may share a physical one, so this shows what a further process really gains.
"""

import multiprocessing
import os
import sys
from multiprocessing.synchronize import Barrier

from benchmarks.rivals.plain_loop import train
from benchmarks.rivals.task import Task


class TaskBesideOthers(Task):
    def __init__(self, folder: str, barrier: Barrier) -> None:
        super().__init__(folder)
        self._barrier = barrier

    def end_round(self) -> None:
        if not self.stamps:  # the timed rounds start together
            self._barrier.wait()
        super().end_round()


def train_without_saving(folders: list[str], barrier: Barrier) -> None:
    for folder in folders:
        train(TaskBesideOthers(folder, barrier))


if __name__ == "__main__":
    folders, cores = sys.argv[1:], len(os.sched_getaffinity(0))
    barrier = multiprocessing.Barrier(cores, timeout=600)
    for _ in range(cores - 1):
        arguments = folders, barrier
        multiprocessing.Process(target=train_without_saving, args=arguments, daemon=True).start()
    for folder in folders:
        train(task := TaskBesideOthers(folder, barrier))
        task.finish("loops")
