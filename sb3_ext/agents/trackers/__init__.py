"""What an agent keeps track of beside its networks: episodes, rewards, betas and noise."""
