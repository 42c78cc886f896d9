"""The steps that an agent has taken, what they say about its task, and how batches are drawn from them."""
