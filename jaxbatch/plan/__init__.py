"""Maps a step to its rows, random keys and shape. Nothing here reads any data.

Begin at `timeline.py`, which finds a step's epoch, and `schedule.py`, which fills its batch.
"""
