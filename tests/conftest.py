"""Settings for every test: no screen, no sound and one thread."""

import os

os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", MPLBACKEND="Agg", OMP_NUM_THREADS="1")

import torch

torch.set_num_threads(1)
