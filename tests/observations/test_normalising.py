"""The rows that kernels normalise, against VecNormalize's own arithmetic."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext.compiled.jit import Indices, Matrix, kernel
from sb3_ext.compiled.table import RowTable, rows_of
from sb3_ext.observations.batches import Reader
from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.inputs import CPU, flatten_inputs
from sb3_ext.observations.rows import FeatureRows
from sb3_ext.observations.scaling import scaler_for

BOX = spaces.Box(-5, 9, (2, 3))
PARTS = spaces.Dict({"a": spaces.Discrete(3), "b": BOX, "c": spaces.Box(0, 1, (2,))})


class Sampled(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space
        space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class Doubling(VecNormalize):
    def _normalize_obs(self, obs, obs_rms):
        return 2 * super()._normalize_obs(obs, obs_rms)


@kernel
def read(table: RowTable, ids: Indices, dense: Matrix) -> None:
    bounds, columns, values = rows_of(table, ids)
    for i in range(len(ids)):
        for entry in range(bounds[i, 0], bounds[i, 1]):
            dense[i, columns[entry]] = values[entry]


@pytest.mark.parametrize(
    ("space", "kind", "keys", "is_raw"),
    [
        (BOX, VecNormalize, None, True),
        (PARTS, VecNormalize, ["b"], True),
        (spaces.Box(1e9, 1e9 + 1, (3,), np.float64), VecNormalize, None, False),
        (BOX, Doubling, None, False),
    ],
)
def test_rows_follow_the_statistics_and_a_switch(space, kind, keys, is_raw):
    venv = kind(DummyVecEnv([lambda: Sampled(space)] * 4), clip_obs=1.2, norm_obs_keys=keys)
    venv.reset()
    reader, scaler = Reader(ObservationCodec(space), CPU), scaler_for(space, 1.0)
    reader.use_normaliser(venv)
    stored = reader.codec.encode(venv.get_original_obs())
    scaler.fit(reader.of_keys(stored).inputs)
    source = FeatureRows(reader.tables, scaler, None, spaces.flatdim(space))
    for step, normalises in enumerate([True, True, False, True]):
        venv.step(np.zeros(4, int))
        venv.norm_obs = normalises
        reader.follow_normaliser()
        assert source.table.is_raw == (is_raw and normalises)
        assert source.table.n_rows == (4 if is_raw and step == 1 else 0)
        source.load(batch := reader.of_keys(stored))
        read(source.table, batch.ids, dense := np.zeros((4, source.width), np.float32))
        th.testing.assert_close(th.from_numpy(dense), flatten_inputs(scaler(batch.inputs)))
