"""Each test here trains for seconds, so it takes one of the five reporting seeds unless asked for all."""

import zlib

SEEDS = (100, 101, 102, 103, 104)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        own = SEEDS[zlib.crc32(metafunc.function.__name__.encode()) % len(SEEDS)]
        metafunc.parametrize("seed", SEEDS if metafunc.config.getoption("all_seeds") else [own])
