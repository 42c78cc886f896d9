"""Time the updates of bsuite's own JAX bootstrapped DQN beside ours.

It has the sizes of the bench's ensemble rows, and is timed through its public ``update``, which stores a
transition, samples a batch and takes a step for each member. Compiling is not timed, and JAX gets one core.

pip install bsuite jax dm-haiku rlax optax
python examples/time_bsuite_agent.py --seconds 10
"""

import argparse
import itertools
import os

# JAX sizes its thread pool by the cores that it may use, when it starts.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.environ["JAX_PLATFORMS"] = "cpu"

import dm_env
import jax
import torch
from bsuite.baselines.jax import boot_dqn

from sb3_ext.cli.bench import print_comparisons
from sb3_ext.experiments.speed import bench_ensemble
from sb3_ext.experiments.speed.bench_agents import Transition
from sb3_ext.experiments.speed.timing import Work, compare


def bsuite_updating(data: list[Transition], n_actions: int) -> Work:
    """bsuite's default agent has the benchmark's sizes, and makes one update for each transition."""
    example = data[0].observation
    agent = boot_dqn.default_agent(
        dm_env.specs.Array(example.shape, example.dtype),
        dm_env.specs.DiscreteArray(n_actions),
        num_ensemble=bench_ensemble.SETTINGS["n_members"],
    )
    transitions = itertools.cycle(data)

    def work() -> int:
        observation, action, reward, reached, terminated, _ = next(transitions)
        outcome = dm_env.termination if terminated else dm_env.transition
        agent.update(dm_env.restart(observation), action, outcome(reward, reached))
        return 1

    # It starts to learn, and so compiles its update, once it holds a batch.
    for _ in range(bench_ensemble.SETTINGS["batch_size"] + 1):
        work()
    return work


def main(seconds: float) -> None:
    torch.set_num_threads(1)
    # Otherwise an update would still be running during our turn.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    rows = []
    for task in bench_ensemble.TASKS:
        model, data = bench_ensemble.build_ensemble(task)
        ours, theirs = bench_ensemble.updating(model), bsuite_updating(data, int(model.action_space.n))
        rows.append(
            compare(f"bsp, {task}", f"bsuite, JAX {jax.__version__}", "updates", ours, theirs, seconds)
        )
    print_comparisons(rows, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time bsuite's bootstrapped DQN beside ours.")
    parser.add_argument(
        "--seconds", type=float, default=10.0, help="time for each side of a row (default 10)"
    )
    seconds = parser.parse_args().seconds
    if not seconds > 0:
        parser.error("--seconds must be above 0")
    main(seconds)
