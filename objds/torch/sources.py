"""The kinds of source, giving tensors."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset

from objds.loading.source import Source
from objds.sources import crops
from objds.sources.mix import mix
from objds.sources.packs import packed
from objds.sources.rows import Rows
from objds.sources.windows import windows
from objds.torch.conversion import TensorSource


class Dataset(TensorSource, Rows):
    """A version of a dataset. An index gives a list of tensors; a slice or a list of indices, a batch of them.

    Args:
        as_dict: `True` makes a row a dict.
        squeeze: `False` keeps the dimension of a `(1,)` attribute.
        config, num_worker_threads, clear, cache_folder_path, index, columns, transform, decode, on_error,
            seed_transforms, with_index, version, cache_limit, offline, timeout, progress, allow_sources: as for
            `objds.Reader`.

    Example:
        >>> dataset = Dataset(DataConfig.from_url("s3://bucket/digits"), cache_limit="200GB")
        >>> image, label = dataset[0]
    """

    _DICT_BY_DEFAULT = False
    _SQUEEZE_BY_DEFAULT = True


class Windows(TensorSource, windows.Windows):
    """Runs of a dataset's rows around anchors, as tensors. It takes the arguments of `objds.Windows`.

    Example:
        >>> windows = Windows(Dataset(config), {"obs/*": (-1, 1), "actions": (0, 16)}, edges="repeat")
    """


class Crops(TensorSource, crops.Crops):
    """Random boxes of a dataset's rows, as tensors. It takes the arguments of `objds.Crops`.

    Example:
        >>> loader = DataLoader(Crops(Dataset(config), (96, 96, 96), per_row=4), 2, shuffle=True)
    """


class Packed(TensorSource, packed.Packed):
    """A dataset's documents in sequences of one length, as tensors. It takes the arguments of `objds.Packed`.

    Example:
        >>> packed = Packed(Dataset(config), "input_ids", 2048, method="best_fit", eos=0)
        >>> loader = DataLoader(packed, 8, shuffle=True, collate_fn=partial(pad_collate, flat=True))
    """


class Mix(TensorSource, mix.Mix):
    """Draws from several of these sources, or sums of them, by weight. It takes the arguments of `objds.Mix`.

    Example:
        >>> mix = Mix({"web": Dataset(web), "code": Dataset(code)}, weights={"web": 0.7, "code": 0.3})
        >>> loader = DataLoader(mix, 32, shuffle=True)
    """

    def _checked(self, name: str, source: Any) -> Source:
        return super()._checked(name, as_mix(source))


def as_mix(dataset: Any) -> Any:
    """`a + b` as a mix, with the same indices. Anything else stays as it is."""
    if type(dataset) is not ConcatDataset:
        return dataset
    return Mix({str(number): one for number, one in enumerate(_terms(dataset))})


def _terms(dataset: Any) -> Iterator[Any]:
    pending = [dataset]  # A sum of a thousand is nested as deep.
    while pending:
        if type(one := pending.pop()) is ConcatDataset:
            pending += reversed(one.datasets)
        else:
            yield one
