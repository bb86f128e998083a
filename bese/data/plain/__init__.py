"""Making shards in plain Python. `pack` joins this into make_shards.py, which needs no bese."""
