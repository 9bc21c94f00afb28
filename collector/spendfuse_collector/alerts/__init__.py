"""What is worth telling, and its delivery."""
