"""What an agent learns: the targets, and the learners that descend on them."""
