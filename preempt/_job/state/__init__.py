"""What the processes of a job know of it, and what they tell each other."""
