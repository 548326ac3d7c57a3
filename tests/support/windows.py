import numpy as np

from objds.torch import Dataset, Windows


def stretches(config, name, **options):
    """The values of an attribute, in the runs of rows that windows join."""
    with Dataset(config, columns=[name], as_dict=True) as dataset:
        windows = Windows(dataset, {name: (0, 2)}, edges="pad", all_rows=True, **options)[:]
    values, goes_on = windows[name][:, 0].numpy(), windows["window_mask"][:, 1].numpy()
    return [run.tolist() for run in np.split(values, np.flatnonzero(~goes_on)[:-1] + 1)]
