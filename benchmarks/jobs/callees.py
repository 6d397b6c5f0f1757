"""The same function several times over, one for each way of annotating it."""


def bare(a, b):
    return a


def ours(a, b):
    return a


def theirs(a, b):
    return a


def step(work):
    return work()
