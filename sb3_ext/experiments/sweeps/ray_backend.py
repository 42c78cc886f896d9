"""Train a sweep's jobs with Ray. Each trains in a scratch folder, whose files come back as its result."""

import logging
import math
import os
import socket
import tempfile
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import torch

from sb3_ext.experiments.reports.heatmaps import draw_run
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.building import build_model, make_config
from sb3_ext.experiments.runs.environments import training_envs
from sb3_ext.experiments.runs.spec import RunSpec
from sb3_ext.experiments.runs.training import Options, clear_unfinished, train_run
from sb3_ext.experiments.runs.user_code import local_modules
from sb3_ext.experiments.sweeps.planning import Job, changed_defaults
from sb3_ext.experiments.sweeps.sweep import LOCK_SECONDS, Backend, Driver, Outcome, failure

# Ray reads these as it is imported. The second keeps all of its services on the loopback address.
LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_RETRIES = 2  # for a run whose process or node dies
_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.5


def check_ray(address: str | None) -> None:
    """Fail at once where Ray itself would keep trying for minutes."""
    if find_spec("ray") is None:
        raise ValueError("--backend ray needs Ray: in the clone, pip install '.[ray]'")
    if address in (None, "auto"):
        return
    try:
        parts = urlsplit(address if "://" in str(address) else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise ValueError(f"--address must be HOST:PORT, ray://HOST:PORT or auto, got {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ValueError(f"no Ray cluster answers at {address}: {error}") from None


def without_api_server() -> AbstractContextManager[Any]:
    """Keep Ray from starting its dashboard's process, which tasks do not need.

    Even with the dashboard and usage statistics off, it queries the cloud providers' metadata addresses,
    and Ray has no option against that.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


@contextmanager
def ray_backend(address: str | None, workers: int | None, say: Callable[[str], None]) -> Iterator[Backend]:
    """Join the cluster at ``address``, or start a Ray that lasts as long as this block.

    :param workers: The most runs at a time. None is one for each CPU that Ray has.
    """
    with mock.patch.dict(os.environ, {} if address else LOCAL_ENVIRONMENT):
        import ray

        modules = [str(path) for path in local_modules()]
        settings: dict[str, Any] = {"runtime_env": {"py_modules": modules}} if modules else {}
        if address is None:
            settings |= {"num_cpus": workers, "include_dashboard": False}
        try:
            with nullcontext() if address else without_api_server():
                try:
                    ray.init(address or "local", logging_level=logging.ERROR, **settings)
                except (RuntimeError, ImportError, ray.exceptions.RayError) as error:
                    raise ValueError(f"cannot use Ray: {error}") from error
            nodes = sum(node["Alive"] for node in ray.nodes())
            say(f"Ray: {nodes:,} nodes, {ray.cluster_resources().get('CPU', 0):,g} CPUs")
            yield partial(_train_all, workers=workers)
        finally:
            ray.shutdown()  # which also ends this sweep's tasks


def wants_gpu(spec: RunSpec) -> bool:
    return str(spec.agent_args.get("device", "")).startswith("cuda")


def task_resources(spec: RunSpec) -> dict[str, Any]:
    """A GPU of its own for a run that names one. Others see none, so that they cannot crowd onto one."""
    if wants_gpu(spec):
        return {"num_gpus": 1}
    return {"num_gpus": 0, "runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}}


def _train_all(jobs: Sequence[Job], driver: Driver, workers: int | None) -> Iterator[Outcome]:
    import ray

    # With any retries of its own, Ray would retry a task that it kills for memory for ever.
    task = ray.remote(num_cpus=1, max_retries=0)(_train)
    deaths: Counter[Path] = Counter()
    has_gpu = bool(ray.cluster_resources().get("GPU"))
    queue = deque(jobs)
    running: dict[Any, Job] = {}
    while (queue or running) and not driver.wants_pause():
        # Twice the CPUs keeps them busy, and shows an autoscaler that more would be used.
        room = workers or 2 * max(int(ray.cluster_resources().get("CPU", 0)), 1)
        while queue and len(running) < room:
            job = queue.popleft()
            if wants_gpu(job.spec) and not has_gpu:
                yield failure(job, "its device is CUDA, and Ray has no GPU", "")
                continue
            options = task.options(**task_resources(job.spec))
            running[options.remote(job.spec, job.settings or {})] = job
        for reference in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
            job = running.pop(reference)
            try:
                result = ray.get(reference)
            except ray.exceptions.RayError as error:
                # A task's own errors come back as values, so this is a death or a node without the package.
                deaths[job.folder] += 1
                if deaths[job.folder] <= _RETRIES and not isinstance(error, ray.exceptions.RayTaskError):
                    queue.appendleft(job)
                    continue
                last_line = str(error).strip().rpartition("\n")[2]
                result = f"{type(error).__name__}: {last_line}", str(error)
            yield _store(job, result) if isinstance(result, dict) else failure(job, *result)


def _train(spec: RunSpec, settings: dict[str, Any]) -> dict[str, bytes] | tuple[str, str]:
    """On a node: the finished run's files by name, or an error and its traceback."""
    torch.set_num_threads(1)
    try:
        with training_envs(spec) as (env, envs):
            own = make_config(spec, env, build_model(spec, env, envs))["settings"]
        if changed := changed_defaults(settings, own):
            raise ValueError(
                f"this node has another default for {changed[0]}; install the same version on it"
            )
        with tempfile.TemporaryDirectory(prefix="hardexplore-") as name:
            folder = Path(name)
            train_run(
                folder,
                spec,
                Options(checkpoint_seconds=math.inf, keep_checkpoint=False, on_finished=draw_run),
            )
            return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}
    except Exception as error:
        return f"{type(error).__name__}: {error}", traceback.format_exc()


def _store(job: Job, contents: dict[str, bytes]) -> Outcome:
    """Write a run's files with the summary last, as training here would have."""
    with files.locked(job.folder, LOCK_SECONDS):
        if clear_unfinished(job.folder):
            for name in sorted(contents, key=lambda name: name == files.SUMMARY):
                with files.replacing(job.folder / Path(name).name) as path:
                    path.write_bytes(contents[name])
    return Outcome(job, "finished")
