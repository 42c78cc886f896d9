"""The classic agents by name. Imports nothing, so that listing them is instant."""

CLASSIC_AGENTS: dict[str, tuple[str, str]] = {
    "ucb": ("sb3_ext.classic.multi_armed:UCB", "Bandit: empirical mean plus a confidence width"),
    "thompson": ("sb3_ext.classic.multi_armed:Thompson", "Bandit: greedy on a Gaussian sample of each arm"),
    "linucb": ("sb3_ext.classic.linear_bandits:LinUCB", "Linear bandit: ridge estimate plus a width"),
    "linear-thompson": (
        "sb3_ext.classic.linear_bandits:LinearThompson",
        "Linear bandit: greedy on a posterior sample",
    ),
    "pre-projection": (
        "sb3_ext.classic.linear_bandits:PreProjection",
        "Linear bandit: the bonus goes into the regression target",
    ),
    "gradient-ucb": (
        "sb3_ext.classic.gradient_ucb:GradientUCB",
        "Neural bandit: LinUCB's width on the network's gradients",
    ),
    "lsvi": ("sb3_ext.classic.lsvi:LSVI", "Least-squares value iteration with epsilon-greedy"),
    "rlsvi": ("sb3_ext.classic.lsvi:RLSVI", "Randomised least-squares value iteration"),
}
