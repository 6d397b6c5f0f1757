from types import SimpleNamespace


def load_shard(index):
    return SimpleNamespace(size=index + 1)


class Dataset:
    def __getitem__(self, index):
        raise NotImplementedError


class Shards(Dataset):
    def __getitem__(self, index):
        return load_shard(index)
