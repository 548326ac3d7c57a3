"""Every case, by name, in the order that they run."""

from functools import partial

from benchmarks.cases import (
    checkpoints,
    cloud,
    combinations,
    corpora,
    editing,
    features,
    linking,
    mixes,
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

_OWN_DATA = ("",)


def _near_and_far(name, title, run, **options):
    return (
        Case(name, f"{title}, on loopback", run, **options),
        Case(f"{name}-20ms", f"{title}, at 20 ms a request", run, delayed=True, **options),
    )


_write, _far_write = _near_and_far("write", "Writing", remote.write, peers=True)
_cold, _far_cold = _near_and_far("cold", "Cold shuffled epoch", remote.cold, peers=True)

CASES = {
    case.name: case
    for case in (
        _write,
        Case("warm", "Warm shuffled epoch, no workers", warm.no_workers, peers=True),
        _cold,
        Case("workers", "Warm shuffled epoch, two workers", warm.two_workers),
        Case("photos", "Random crops of 500 by 375 JPEGs", training.small_photos, _OWN_DATA, peers=True),
        Case("large-photos", "Random crops of 2000 by 1500 JPEGs", training.large_photos, _OWN_DATA),
        *(
            Case(
                f"{name}-gop-{gop}",
                f"{title} of H.264 with a keyframe every {gop}",
                partial(recordings.warm, gop, length),
                _OWN_DATA,
            )
            for name, title, length in (
                ("frames", "Random frames", 1),
                ("clips", "Clips of 16", recordings.CLIP),
            )
            for gop in (2, 30)
        ),
        Case("cloud-video", "A cold epoch of clips, over a cloud-like link", recordings.cold, _OWN_DATA),
        Case("speech", "Speech in batches by duration", recordings.speech, _OWN_DATA),
        Case("batch-transform", "Dividing each batch by 255", training.batch_transform, ("small",)),
        Case("overlap", "A loop whose step takes as long as decoding a batch", training.overlap, _OWN_DATA),
        Case("memory", "Ten epochs of decoding", training.memory, _OWN_DATA),
        Case("many-shards", "Warm shuffled epoch over 2,000 shards", warm.many_shards),
        Case("compressed", "Warm shuffled epoch of compressed data", warm.compressed),
        Case("ten-times", "Ten times the rows", warm.ten_times),
        *_near_and_far("row", "One uncached row in index mode", remote.row, peers=True),
        *_near_and_far("batch", "A random batch of 64 in index mode", remote.batch, peers=True),
        *_near_and_far("scan", "An ordered scan in index mode", remote.scan),
        Case(
            "waiting",
            "A cold loop whose step takes 20 ms, at 20 ms a request",
            remote.waiting,
            ("small", "tokens"),
            delayed=True,
        ),
        Case("first-batch", "The first batch of a cold 2 GB dataset", remote.first_batch, ("tokens",)),
        Case(
            "accuracy",
            "Test accuracy after training on class-sorted rows",
            shuffling.accuracy,
            _OWN_DATA,
            peers=True,
        ),
        Case("many-nodes", "What one of 128 nodes downloads", shuffling.many_nodes, _OWN_DATA),
        Case("slow-link", "A cold epoch at 50 ms and 10 MB/s", shuffling.slow_link, ("tokens", "images")),
        *(
            Case(
                f"cloud-{name}",
                f"{title}, over a cloud-like link",
                run,
                ("tokens",),
                peers=name in ("cold", "steps", "write", "slow", "column", "view"),
            )
            for name, title, run in (
                ("ranges", "Plain ranged requests", cloud.ranges),
                ("cold", "Cold shuffled epoch", cloud.cold),
                ("steps", "A cold loop whose steps take as long as the download", cloud.steps),
                ("write", "Writing", cloud.write),
                ("slow", "Index mode when 1% of requests take 1.5 s", cloud.slow_requests),
                ("column", "One column of 0.1%", partial(cloud.fetched, "column", 2)),
                ("view", "A view of 5% in runs of 20 rows", partial(cloud.fetched, "view", 8)),
                ("small-cache", "A cache of 2%", cloud.small_cache),
                ("busy", "A download over TLS beside Python", partial(cloud.beside_python, "download")),
                ("busy-index", "Index mode over TLS beside Python", partial(cloud.beside_python, "index")),
                ("busy-write", "Writing over TLS beside Python", partial(cloud.beside_python, "write")),
            )
        ),
        *(
            Case(
                f"cloud-linked-{kind}",
                f"Linked {title}, over a cloud-like link",
                partial(corpora.linked, kind),
                (workload,),
                peers=kind == "tars",
            )
            for kind, title, workload in (
                ("tars", "WebDataset tars", "images"),
                ("npy", ".npy files", "tokens"),
                ("megatron", "Megatron token files", "tokens"),
            )
        ),
        Case("evicted", "A shuffled epoch whose pages keep being evicted", shuffling.evicted, ("tokens",)),
        Case("ten-thousand", "Later epochs over 10,000 shards", shuffling.ten_thousand, ("small",)),
        Case("billion", "Opening a billion rows in 100,000 shards", features.billion, _OWN_DATA),
        Case("ragged", "Warm shuffled epoch of variable-length rows", features.ragged, _OWN_DATA),
        Case("mix", "Warm shuffled epoch of a mix of three", mixes.three, ("small", "tokens"), peers=True),
        Case("plain-rows", "Warm shuffled epoch, against earlier revisions", combinations.plain_rows),
        Case(
            "combined-rows",
            "Mixes, edits, weights and groups of rows and windows",
            combinations.rows,
            _OWN_DATA,
        ),
        Case(
            "combined-tokens", "Mixes, edits, weights and groups of documents", combinations.tokens, _OWN_DATA
        ),
        Case(
            "further-ranks", "Opening packs on a node's further ranks", combinations.opening_packs, _OWN_DATA
        ),
        Case("crops", "Warm boxes of 96³ from volumes of differing shapes", combinations.crops, _OWN_DATA),
        Case("many-sources", "Opening and resuming a mix of 1,000 sources", mixes.thousand, _OWN_DATA),
        Case("packing", "Warm shuffled epoch of packed documents", packing.warm, _OWN_DATA, peers=True),
        Case("many-documents", "Opening packs of 100 million documents", packing.hundred_million, _OWN_DATA),
        Case(
            "trainer-resume",
            "Resuming a Trainer at step 100,000, at 20 ms a request",
            trainers.resume,
            _OWN_DATA,
            delayed=True,
        ),
        Case("windows", "Shuffled 64-step windows over a million rows", features.windows, _OWN_DATA),
        Case("sample-log", "Logging an epoch of a million samples", features.sample_log, _OWN_DATA),
        Case("ingest", "Ingesting with a CPU-bound function", features.ingest, _OWN_DATA),
        Case("import", "Importing a 4 GB HDF5 file", features.import_file, _OWN_DATA),
        Case("import-parquet", "Importing Parquet", partial(features.import_table, ".parquet"), _OWN_DATA),
        Case("import-jsonl", "Importing JSON Lines", partial(features.import_table, ".jsonl"), _OWN_DATA),
        *(
            Case(
                f"link-{name}",
                f"{title}, at 20 ms a request",
                partial(linking.linked, name),
                _OWN_DATA,
                delayed=True,
                peers=True,
            )
            for name, title in (
                ("gzip", "Linked images in gzip chunks"),
                ("episodes", "Linked episodes, a group each"),
                ("fields", "Linked fields shaped (trajectory, time, x, y)"),
            )
        ),
        Case(
            "link-million", "Opening a million linked chunks", linking.million_chunks, _OWN_DATA, delayed=True
        ),
        *(
            Case(
                f"link-{kind}",
                f"{title}, over a cloud-like link",
                partial(science.cold, kind),
                _OWN_DATA,
                peers=kind == "zarr",
            )
            for kind, title in (
                ("zarr", "A linked Zarr store"),
                ("netcdf", "A linked archive of netCDF, one variable a file"),
                ("cells", "Linked AnnData"),
            )
        ),
        Case(
            "warm-cells", "Warm shuffled epoch of linked AnnData", science.warm_cells, _OWN_DATA, peers=True
        ),
        Case(
            "link-zarr-million", "Linking a Zarr store of a million chunks", science.million_chunks, _OWN_DATA
        ),
        Case("checkpoint", "Saving and loading 1 GB of model and optimizer", checkpoints.run, _OWN_DATA),
        *_near_and_far(
            "edits", "Adding a column, updating and deleting", editing.edits, workloads=("small",), peers=True
        ),
        Case("edited", "Warm shuffled epoch after edits", editing.warm, ("small", "tokens")),
        Case(
            "many-edits",
            "Opening after 1,000 edits, at 20 ms a request",
            editing.many_edits,
            ("small",),
            delayed=True,
        ),
        Case("cold-azure", "Cold shuffled epoch from Azurite", remote.cold_azure),
        _far_cold,
        _far_write,
    )
}
