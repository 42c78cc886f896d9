"""Small tasks, each of which tempts one kind of heuristic into a wrong policy."""

import gymnasium as gym
import numpy as np

from gym_hardexplore.envs.oracle import TabularTask
from gym_hardexplore.envs.oracle_tasks import END, Task


def tabular(table, time_limit=100):
    """``table[state][action]`` lists (chance, next state, reward), or is one (next state, reward)."""
    cells = np.zeros((len(table), len(table[0]), 2, 3))
    for state, actions in enumerate(table):
        for action, outcomes in enumerate(actions):
            outcomes = outcomes if isinstance(outcomes, list) else [(1, *outcomes)]
            cells[state, action, : len(outcomes)] = outcomes
    return TabularTask(Task(cells[..., 1].astype(int), cells[..., 0], cells[..., 2], time_limit=time_limit))


def stay():
    """From the middle of three cells, the left wall pays 0.1 a step and leaving on the right pays 2."""
    return tabular([[(1, 0), (2, 0)], [(1, 0.1), (0, 0)], [(0, 0), (END, 2)]])


def salary():
    """Every step pays 1,000. A lap of six cells adds 1, and a wrong action goes back to the first."""
    moves = [[((state + 1) % 6, 1000 + (state == 5)), (0, 1000)] for state in range(6)]
    return tabular([own[:: 1 - 2 * (state % 2)] for state, own in enumerate(moves)])


def retry():
    """Steps cost 1. Try for an end that comes a quarter of the time, or walk 12 steps."""
    walk = [[(state + 1 if state < 11 else END, -1)] * 2 for state in range(1, 12)]
    return tabular([[[(0.25, END, -1), (0.75, 0, -1)], (1, -1)], *walk])


def quit_or_pay(prize=2):
    """Quit for 0 at any time, or pay 1 for each of five steps and then get the prize."""
    return tabular([*([(END, 0), (state + 1, -1)] for state in range(5)), [(END, 0), (END, prize)]])


def gamble(prize=5, chance=0.1, otherwise=0):
    """After seven steps, take a sure 1 or the chance of a prize."""
    bet = [(chance, END, prize), (1 - chance, END, otherwise)]
    return tabular([*([(state + 1, 0)] * 2 for state in range(7)), [(END, 1), bet]])


def slip():
    """Five moves that each work half of the time lead to 1. Giving up at the start pays 0.7."""
    moves = [[(0.5, s + 1, 0) if s < 4 else (0.5, END, 1), (0.5, s, 0)] for s in range(5)]
    return tabular([[(END, 0.7) if s == 0 else (s - 1, 0), moves[s]] for s in range(5)])


def laps():
    """It never ends: stay for 0.3 a step, or go round a lap of 15 steps for 7.5."""
    lap = [[(state, 0), (state + 1, 0) if state < 14 else (0, 7.5)] for state in range(1, 15)]
    return tabular([[(0, 0.3), (1, 0)], *lap], time_limit=None)


def cliff():
    """A short path on which a wrong action is fatal, and a safe one that is three steps longer."""
    short = [[(state + 1, -1) if state < 4 else (END, -1), (END, -100)] for state in range(1, 5)]
    safe = [[(state + 1, -1) if state < 11 else (END, -1)] * 2 for state in range(5, 12)]
    return tabular([[(1, -1), (5, -1)], *short, *safe])


class Drawn(gym.Env):
    """Each step shows a fresh draw. Subclasses give ``draw`` and ``outcome``."""

    time_limit = 100
    steps_in_all = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        self.steps, self.steps_in_all = self.steps + 1, self.steps_in_all + 1
        reward, terminated = self.outcome(action)
        return self._show(), float(reward), terminated, self.steps == self.time_limit and not terminated, {}

    def _show(self):
        self.shown = np.array(self.draw(), np.float32)
        return self.shown.copy()


class Offer(Drawn):
    """Take the number shown as the reward and end, or wait for another."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def draw(self):
        return [self.np_random.random()]

    def outcome(self, action):
        return action * self.shown[0], action == 1


class Cue(Offer):
    """Each of 20 steps pays 1 for saying whether the number shown is over a half."""

    def outcome(self, action):
        return action == (self.shown[0] > 0.5), self.steps == 20


class Penalty(Drawn):
    """One of four questions, whose right answers are 0 to 3. A fifth action costs a fortune."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(5)

    def __init__(self, cost=10_000, right=1):
        self.cost, self.right = cost, right

    def draw(self):
        return np.eye(4)[self.np_random.integers(4)]

    def outcome(self, action):
        return -self.cost if action == 4 else self.right - 1 + self.shown[action], True


class LateFlag(Drawn):
    """A feature of 0 or 500 means nothing. The answer is a flag, which stays at 0 until step 400."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size=1.0, bounds=(500, 1)):
        self.size, self.observation_space = size, gym.spaces.Box(np.zeros(2, "f"), np.array(bounds, "f"))

    def draw(self):
        feature, flag = self.np_random.integers(2, size=2)
        return [500 * feature, self.size * flag * (self.steps_in_all >= 400)]

    def outcome(self, action):
        return action == (self.shown[1] > 0), True


class Corridor(Drawn):
    """Six cells that look alike. Two actions move, and the other two end the episode at the far end."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(4)
    time_limit = 30
    arrivals = 0

    def draw(self):
        return [1]

    def outcome(self, action):
        self.cell = 0 if self.steps == 1 else self.cell
        is_over = self.cell == 5 and action >= 2
        self.cell = min(max(self.cell + (action == 0) - (action == 1), 0), 5)
        self.arrivals += is_over
        return is_over and action == 2, is_over


class NearGoal(Drawn):
    """A goal worth 1 is three steps away, the other action idles, and the observation holds a clock."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def draw(self):
        self.cell = self.cell if self.steps else 0
        return [self.cell / 3, self.steps / self.time_limit]

    def outcome(self, action):
        self.cell += action
        return self.cell == 3, self.cell == 3


class Walk(gym.Env):
    """A position that is seen only as one of a few ``views``. Subclasses give ``view`` and ``outcome``."""

    views, time_limit = 6, 100
    action_space = gym.spaces.Discrete(2)
    steps_in_all = 0

    @property
    def observation_space(self):
        return gym.spaces.Box(0, 1, (self.views,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps, self.colour = 0, 0, self.np_random.integers(4)
        return self._show(), {}

    def step(self, action):
        self.steps, self.steps_in_all = self.steps + 1, self.steps_in_all + 1
        reward, ended = self.outcome(action)
        return self._show(), float(reward), bool(ended), self.steps == self.time_limit and not ended, {}

    def view(self):
        return self.place

    def _show(self):
        return (np.arange(self.views) == self.view()).astype("f")


class Stripes(Walk):
    """Every other cell has the episode's colour. Leaving at the start pays 0.5, and ten cells on lies 1."""

    def outcome(self, action):
        if action == 0:
            return 0.5 * (self.place == 0), True
        has_won = self.wins()
        self.place += 1
        return has_won, has_won

    def view(self):
        return 0 if self.place == 0 else 1 if self.place % 2 else 2 + self.colour

    def wins(self):
        return self.place == 9


class EndlessStripes(Stripes):
    """There is no far end, but a step off a coloured cell wins one time in ten."""

    time_limit = 200

    def wins(self):
        return self.view() > 1 and self.np_random.random() < 0.1


class Hall(Walk):
    """A gate, a porch of the episode's colour, and 20 cells that look alike. Going forward wins."""

    time_limit = 40

    def view(self):
        return {0: 5, 1: self.colour}.get(self.place, 4)

    def outcome(self, action):
        self.place = max(self.place + 2 * action - 1, 0)
        return self.place == 22, self.place == 22


class Quiz(Walk):
    """Four questions pay 1 each. The first right answer to the first one after ``lucky_step`` pays 10,000."""

    views, action_space = 5, gym.spaces.Discrete(4)

    def __init__(self, lucky_step=np.inf):
        self.lucky_step = lucky_step

    def outcome(self, action):
        reward = int(action == (2, 0, 3, 1)[self.place])
        if reward and not self.place and self.steps_in_all >= self.lucky_step:
            reward, self.lucky_step = 10_000, np.inf
        self.place += 1
        return reward, self.place == 4


class CostlyMoves(Walk):
    """On a 6 x 6 grid a move costs 0.01, staying is free, and the far corner pays 1."""

    views, time_limit, action_space = 36, 50, gym.spaces.Discrete(5)

    def outcome(self, action):
        move = [(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0)][action]
        self.place = np.add(divmod(self.place, 6), move).clip(0, 5) @ (6, 1)
        return (self.place == 35) - 0.01 * any(move), self.place == 35


class BetterGoal(Walk):
    """Three steps to the right pay 1. After ``change`` steps in all, three to the left pay 2."""

    views, time_limit = 7, 20

    def __init__(self, change=0):
        self.change = change

    def view(self):
        return self.place + 3

    def outcome(self, action):
        self.place += 2 * action - 1
        return {3: 1, -3: 2 * (self.steps_in_all > self.change)}.get(self.place, 0), abs(self.place) == 3


class CueThenNoise(Drawn):
    """The first step shows a cue, the later ones random bits, and the fifth asks for the cue."""

    observation_space, action_space = gym.spaces.Box(0, 1, (9,)), gym.spaces.Discrete(2)

    def draw(self):
        if self.steps:
            return [0, 0, self.steps == 4, *self.np_random.integers(2, size=6)]
        self.cue = self.np_random.integers(2)
        return np.eye(9)[self.cue]

    def outcome(self, action):
        return self.steps == 5 and action == self.cue, self.steps == 5


class Aim(Offer):
    """One continuous action, whose best value is neither an end nor the middle."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def draw(self):
        return [1]

    def outcome(self, action):
        return 1 - 4 * (action[0] - 0.5) ** 2, True


class Dials(Aim):
    """Four dials at 0 pay 1. Otherwise each dial at 2 pays 0.15, which draws every one away from 0."""

    action_space = gym.spaces.MultiDiscrete([3] * 4)

    def outcome(self, action):
        return 0.15 * (action == 2).sum() if action.any() else 1, True
