"""Packing, which is the files here, then runs/, leaderboard/ and check/, in import order."""
