"""A short form of soak.py."""

import soak


def test_random_kills_on_random_rank_counts(new_run):
    soak.soak(new_run(soak.KEYS), new_run(soak.KEYS), kills=10, seed=1)
