import numpy as np
from torch.utils.data import DataLoader, DistributedSampler

INDEX = "dataset_sample_index"


def loader(samples=10, batch_size=4, rank=0, ranks=1, **options):
    """`batch_size` is global."""
    sampler = DistributedSampler(range(samples), ranks, rank, shuffle=False) if ranks > 1 else None
    return DataLoader(range(samples), batch_size // ranks, sampler=sampler, **options)


def rows(*indices, loss=None):
    indices = np.array(indices, np.int64)
    return {INDEX: indices, "loss": np.array(indices / 2 if loss is None else loss, np.float32)}


def lists(columns):
    return {name: values.tolist() for name, values in columns.items()}


def trained(log, name=INDEX, **where):
    return log.read_train_tensors(name, as_numpy=True, **(where or {"epoch_idx": 0}))[name].tolist()


def evaluated(log, step=0, **options):
    read = log.read_eval_tensors([INDEX, "loss"], step_idx=step, as_numpy=True, **options)
    return list(zip(read[INDEX].tolist(), read["loss"].tolist(), strict=True))
