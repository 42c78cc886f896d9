"""The deep agents, and the one DQN core that they share."""
