"""Each thread's scratch matrices, and jobs on the second core."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sb3_ext.compiled import scratch
from sb3_ext.compiled.calls import address_of
from sb3_ext.compiled.jit import Indices, Matrix, kernel, part
from sb3_ext.compiled.native import own_address, peek
from sb3_ext.compiled.scratch import clear_scratch, empty_matrix, rewind_scratch, scratch_mark, zero_matrix
from sb3_ext.compiled.second_core import DONE, IS_ASLEEP, STATE, second_core
from sb3_ext.compiled.structs import Struct


@kernel
def numbered(count: int, width: int) -> Matrix:
    """The first and last entries of so many matrices, each filled with its number, once all are made."""
    clear_scratch()
    matrices, ends = [zero_matrix(3, width) for _ in range(count)], np.empty((count, 2), np.float32)
    for number, matrix in enumerate(matrices):
        matrix.fill(matrix[0, 0] + number)
    for number, matrix in enumerate(matrices):
        ends[number, 0], ends[number, 1] = matrix[0, 0], matrix[-1, -1]
    return ends


@kernel
def addresses() -> tuple[int, int, int]:
    clear_scratch()
    first, mark = empty_matrix(1, 3), scratch_mark()
    second = empty_matrix(1, 3)
    rewind_scratch(mark)
    return first.ctypes.data, second.ctypes.data, empty_matrix(1, 3).ctypes.data


@pytest.mark.parametrize(("count", "width"), [(5, 7), (3, scratch.MAX_MATRIX), (300, scratch.SIZE // 1200)])
def test_matrices_never_overlap_in_a_block_beyond_it_or_without_one(count, width):
    expected = np.arange(count).repeat(2).reshape(-1, 2)
    np.testing.assert_array_equal(numbered(count, width), expected)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(numbered, count, width).result(), expected)


def test_a_block_is_aligned_and_reused():
    first, second, third = addresses()
    assert first % 64 == 0 and second == third == first + 64 and addresses()[0] == first


class Count(Struct):
    total: int
    size: int
    runner: int


@part
def add_up(job: Count) -> None:
    job.total += len(np.ones(job.size))
    job.runner = own_address()


@kernel
def word(words: Indices, place: int) -> int:
    return peek(words, place)


def wait_until(place, value):
    while word(second_core._desk.words, place) != value:
        time.sleep(0.001)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_each_job_runs_once_whoever_takes_it(is_allowed):
    job, n_threads = Count(size=2), threading.active_count()
    with second_core.lent(is_allowed):
        for _ in range(20_000):
            second_core.start(address_of(add_up), job)
        assert threading.active_count() == n_threads + is_allowed
    assert job.total == 40_000 and threading.active_count() == n_threads


def test_an_idle_thread_sleeps_and_a_job_wakes_it():
    here, there = Count(size=1), Count(size=1)
    second_core.start(address_of(add_up), here)
    second_core.finish()
    with second_core.lent(True):
        for _ in range(3):
            second_core.start(address_of(add_up), there)
            wait_until(STATE, DONE)
            wait_until(IS_ASLEEP, 1)
    assert there.total == 3 and there.runner not in (0, here.runner)


def test_a_job_s_failure_reaches_the_first_thread():
    with second_core.lent(True):
        second_core.start(address_of(add_up), Count(size=2**58))
        with pytest.raises(MemoryError, match="batch_size"):
            second_core.finish()
        second_core.start(address_of(add_up), job := Count(size=1))
    assert job.total == 1
