"""What `spendfuse doctor` looks at."""
