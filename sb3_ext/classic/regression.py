"""Ridge regression, with its confidence widths and its posterior samples."""

import math

import numpy as np

from sb3_ext.classic.base import Statistics

# A (d, d) matrix of this width takes 134 MB.
MAX_FEATURES = 4096


class RidgeRegression(Statistics):
    """theta = (X'X + ridge I)^-1 X'y, kept up to date in O(d^2) a row, without storing X.

    The inverse is held as ``root @ root.T``. Rounding cannot make that indefinite, and it gives samples
    with no factorisation.
    """

    def __init__(self, dimension: int, ridge: float) -> None:
        if dimension > MAX_FEATURES:
            raise ValueError(f"ridge regression takes at most {MAX_FEATURES:,} features, got {dimension:,}")
        self.root = np.eye(dimension) / math.sqrt(ridge)
        self.moment = np.zeros(dimension)  # X'y
        self.theta = np.zeros(dimension)

    def add(self, x: np.ndarray, y: float) -> None:
        """Add the row x (d,) with target y, by Potter's square-root form of the Sherman-Morrison update."""
        whitened = x @ self.root
        scale = 1 + whitened @ whitened
        self.root -= np.outer(self.root @ whitened, whitened / (scale + math.sqrt(scale)))
        self.moment += y * x
        self.theta = self.root @ (self.moment @ self.root)

    def width(self, x: np.ndarray, beta: float) -> np.ndarray:
        """2 sqrt(beta x' (X'X + ridge I)^-1 x), of Chen's Algorithm 1 and Lemma 3.2.2: (..., d) to (...)."""
        return 2 * np.sqrt(beta * np.square(x @ self.root).sum(axis=-1))

    def sample(self, noise_variance: float, rng: np.random.Generator) -> np.ndarray:
        """A draw from N(theta, v (X'X + ridge I)^-1), the posterior for the prior N(0, v / ridge I). (d,)."""
        return self.theta + math.sqrt(noise_variance) * self.root @ rng.standard_normal(len(self.theta))


def ridge_fit(x: np.ndarray, y: np.ndarray, ridge: float, centre: np.ndarray | float = 0.0) -> np.ndarray:
    """argmin of |y - X theta|^2 + ridge |centre - theta|^2, solved directly: (n, d) and (n,) to (d,)."""
    return np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y + ridge * centre)


def fit_towards_prior(
    x: np.ndarray,
    y: np.ndarray,
    noise_variance: float,
    prior_mean: np.ndarray,
    prior_variance: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """A posterior sample by form (2) of the slides' Lemma 1: fit noisy targets, pulled to a prior sample.

    argmin of |y~ - X theta|^2 + (v / lambda) |theta~ - theta|^2, with y~ ~ N(y, v I) and
    theta~ ~ N(prior_mean, lambda I). Shapes: x (n, d), y (n,), prior_mean and the result (d,).
    """
    targets = rng.normal(y, math.sqrt(noise_variance))
    prior = rng.normal(prior_mean, math.sqrt(prior_variance))
    return ridge_fit(x, targets, noise_variance / prior_variance, centre=prior)


def fit_on_top_of_prior(
    x: np.ndarray,
    y: np.ndarray,
    noise_variance: float,
    prior_mean: np.ndarray,
    prior_variance: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """A posterior sample by form (3) of Lemma 1: freeze a prior sample, and fit what it leaves over.

    theta~ + argmin of |y~ - X (theta~ + theta)|^2 + (v / lambda) |theta|^2. Otherwise as form (2).
    """
    targets = rng.normal(y, math.sqrt(noise_variance))
    prior = rng.normal(prior_mean, math.sqrt(prior_variance))
    return prior + ridge_fit(x, targets - x @ prior, noise_variance / prior_variance)
