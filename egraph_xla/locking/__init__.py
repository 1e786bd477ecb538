"""Lock files, which pin what was decided for each program."""
