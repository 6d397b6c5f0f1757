import contextlib


class Trainer:
    def __init__(self, dataset):
        self.dataset, self.updates, self.stride, self.index = dataset, 20, 1, 0

    @property
    def current(self):
        return self.updates + 1

    def resume(self):
        pass

    def fetch(self):
        self.index += 1
        return self.dataset[self.index]

    def update(self):
        self.updates += self.stride


def counts(function):
    function.counts = True
    return function


@contextlib.contextmanager
def timer():
    yield


def make_hook():
    def hook():
        exported()

    return hook


def walk(depth):
    if depth:
        walk(depth - 1)


def exported():
    pass


exported.public = True


def private():
    pass


def report(config):
    pass
