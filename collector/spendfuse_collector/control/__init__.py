"""What is pushed to programs: the rules in force, and kills."""
