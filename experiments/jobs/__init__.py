"""Users' scripts, from start to end. `LONGER=20` in the environment gives the long form of each."""
