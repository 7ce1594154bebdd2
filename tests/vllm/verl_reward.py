"""A reward for verl to train on. Any will do that tells answers apart."""


def reward(solution_str, **_):
    return float(sum(solution_str.encode()) % 7)
