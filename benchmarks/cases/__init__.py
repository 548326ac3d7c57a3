"""Every case, by name, in the order that they run."""

from functools import partial

from benchmarks.cases import (
    checkpoints,
    cloud,
    combinations,
    corpora,
    editing,
    linking,
    packing,
    recordings,
    remote,
    science,
    shuffling,
    trainers,
    training,
    warm,
)
from benchmarks.harness import Case

_OWN_DATA, _TOKENS = ("",), ("tokens",)


def _near_and_far(name, title, run, **options):
    return (
        Case(name, f"{title}, on loopback", run, peers=True, **options),
        Case(f"{name}-20ms", f"{title}, at 20 ms a request", run, delayed=True, peers=True, **options),
    )


_CLOUD = (
    Case(
        "cloud-steps",
        "A cold epoch whose steps take as long as the download",
        cloud.steps,
        _TOKENS,
        peers=True,
    ),
    Case("cloud-cold", "A cold shuffled epoch", cloud.cold, _TOKENS, peers=True),
    Case("cloud-ranges", "What the link carries", cloud.ranges, _TOKENS),
    Case("cloud-write", "Writing", cloud.write, _TOKENS, peers=True),
    Case("cloud-column", "One column of 0.1%", partial(cloud.fetched, "column", 2), _TOKENS, peers=True),
    Case(
        "cloud-view",
        "A view of 5% in runs of 20 rows",
        partial(cloud.fetched, "view", 8),
        _TOKENS,
        peers=True,
    ),
    Case("cloud-slow", "Index mode when 1% of requests take 1.5 s", cloud.slow_requests, _TOKENS, peers=True),
    Case("cloud-busy", "A download over TLS beside busy Python", cloud.beside_python, _TOKENS),
    Case("cloud-small-cache", "A cache of 2%", cloud.small_cache, _TOKENS),
)
_SHUFFLE = (
    Case(
        "accuracy",
        "Test accuracy after training on class-sorted rows",
        shuffling.accuracy,
        _OWN_DATA,
        peers=True,
    ),
    Case("many-nodes", "What one of 128 nodes downloads", shuffling.many_nodes, _OWN_DATA),
)
_WARM = (
    Case("warm", "A shuffled epoch without workers", warm.epochs, peers=True),
    Case("combined-rows", "Mixes, edits, weights and groups of rows", combinations.rows, _OWN_DATA),
    Case("combined-tokens", "Mixes, edits, weights and groups of documents", combinations.tokens, _OWN_DATA),
    Case("packing", "Packed documents", packing.warm, _OWN_DATA, peers=True),
    Case("photos", "Random crops of 500 by 375 JPEGs", training.random_crops, _OWN_DATA, peers=True),
    Case("crops", "Boxes of 96³ from volumes of differing shapes", combinations.crops, _OWN_DATA),
    Case("warm-cells", "Linked AnnData", science.warm_cells, _OWN_DATA, peers=True),
)
_LINKED = (
    Case("cloud-linked-tars", "WebDataset tars", partial(corpora.linked, "tars"), ("images",), peers=True),
    Case("cloud-linked-npy", ".npy files", partial(corpora.linked, "npy"), _TOKENS),
    Case("cloud-linked-megatron", "Megatron token files", partial(corpora.linked, "megatron"), _TOKENS),
    Case("link-zarr", "A Zarr store", partial(science.cold, "zarr"), _OWN_DATA, peers=True),
    Case("link-netcdf", "netCDF, one variable a file", partial(science.cold, "netcdf"), _OWN_DATA),
    Case("link-cells", "AnnData", partial(science.cold, "cells"), _OWN_DATA),
    Case(
        "link-gzip",
        "HDF5 in gzip chunks, at 20 ms a request",
        linking.linked,
        _OWN_DATA,
        delayed=True,
        peers=True,
    ),
)
_RECORDINGS = (
    *(
        Case(
            f"{name}-gop-{gop}",
            f"{title} of H.264, a keyframe every {gop}",
            partial(recordings.warm, gop, length),
            _OWN_DATA,
        )
        for name, title, length in (("frames", "Random frames", 1), ("clips", "Clips of 16", recordings.CLIP))
        for gop in (2, 30)
    ),
    Case("cloud-video", "A cold epoch of clips, over the cloud-like link", recordings.cold, _OWN_DATA),
    Case("speech", "Speech in batches by duration", recordings.speech, _OWN_DATA),
)
_RESUMING = (
    Case("trainer-resume", "Resuming a Trainer at step 100,000", trainers.resume, _OWN_DATA, delayed=True),
    Case("checkpoint", "1 GB of model and optimizer, on loopback", checkpoints.run, _OWN_DATA),
)
_NEAR = (
    *_near_and_far("cold", "A cold shuffled epoch", remote.cold),
    *_near_and_far("write", "Writing", remote.write),
    *_near_and_far("row", "One uncached row in index mode", remote.row),
    *_near_and_far("batch", "A random batch of 64 in index mode", remote.batch),
    *_near_and_far("edits", "Editing", editing.edits, workloads=("small",)),
)

SECTIONS = {
    "Over a cloud-like link": _CLOUD,
    "What the shuffle gives and costs": _SHUFFLE,
    "Warm epochs": _WARM,
    "Cold epochs of linked files": _LINKED,
    "Video and speech": _RECORDINGS,
    "Trainers and checkpoints": _RESUMING,
    "On a link without a limit": _NEAR,
}
CASES = {case.name: case for section in SECTIONS.values() for case in section}
