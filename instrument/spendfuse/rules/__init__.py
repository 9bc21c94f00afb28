"""The rules file as typed rules, with matching and windows."""
