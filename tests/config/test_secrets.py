"""A dump that may go to a file holds no key, and processes that are sent a config or a dataset still connect."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cloudpickle
import joblib
import multiprocess
import pytest
import torch
import yaml
from minio.credentials import StaticProvider

from objds import DataConfig, DataSaver, Reader, StorageConfig
from objds.torch import DataLoader, Dataset
from objds.write.ingest.records import fingerprint_of
from tests.support.groups import in_group
from tests.support.programs import aws_variables, run_python

SECRET = "hunter2hunter2"


def torch_save(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def dumps_of(value):
    return b"".join(
        [pickle.dumps(value), cloudpickle.dumps(value), torch_save(value), yaml.dump(value).encode()]
    )


def saved(location):
    config = DataConfig(**location, dataset_name="d", attributes=[("number", "int64", ())])
    with DataSaver(config) as saver:
        saver({"number": [4, 5, 6]})
    return config


def numbers(config):
    return Reader(config, index=True)[:]["number"].tolist()


def importable_provider():
    return StaticProvider("someone", SECRET)


@pytest.mark.parametrize(
    "settings",
    [
        {"access_key": "someone", "secret_key": SECRET},
        {"access_key": "someone", "secret_key": "other", "session_token": SECRET},
        {"credentials": StaticProvider("someone", SECRET)},
        {"credentials": partial(StaticProvider, "someone", SECRET)},
        {"credentials": lambda: StaticProvider("someone", SECRET)},
        {"credentials": importable_provider},
        {"allow_sources": StorageConfig("127.0.0.1:9", "someone", SECRET)},
    ],
)
def test_a_dumped_config_holds_no_key_and_is_whole_in_its_own_process(settings):
    config = DataConfig("127.0.0.1:9", dataset_name="d", **settings)
    assert SECRET.encode() not in dumps_of({"hyper_parameters": [config, config.store()]})
    assert pickle.loads(pickle.dumps(config)) == config
    assert yaml.unsafe_load(yaml.dump(config)) == config
    assert vars(copy.copy(config)) == vars(config)


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_a_dumped_dataset_or_loader_holds_no_key(request, kind):
    config = saved(request.getfixturevalue(f"{kind}_location"))
    dataset = Dataset(config)
    loader = DataLoader(dataset, 2)
    assert len(list(loader)) == 2
    dumped = pickle.dumps([dataset, loader, Reader(config, index=True)]) + dumps_of(config.store())
    assert config.secret_key.encode() not in dumped


def test_nor_keys_and_passwords_from_the_environment(minio, s3_location, monkeypatch):
    for name, value in (aws_variables(minio) | {"https_proxy": f"http://me:{SECRET}@127.0.0.1:9"}).items():
        monkeypatch.setenv(name, value)
    config = saved(s3_location | {"access_key": None, "secret_key": None})
    sources = config.replace(allow_sources="http://127.0.0.1:9/files").sources()
    dumped = pickle.dumps([Reader(config), sources.open("http://127.0.0.1:9/files/a.h5")])
    assert minio.secret_key.encode() not in dumped and SECRET.encode() not in dumped


def test_a_file_takes_the_keys_of_the_process_that_loads_it(minio, s3_location, tmp_path):
    (tmp_path / "reader").write_bytes(pickle.dumps(Reader(saved(s3_location), index=True)))
    program = """
import os, pickle, sys, pytest, objds
load = lambda: pickle.load(open(sys.argv[1], "rb"))[:]["number"].tolist()
assert load() == [4, 5, 6]
del os.environ["AWS_ACCESS_KEY_ID"]
with pytest.raises(objds.errors.AccessError, match="AWS_SECRET_ACCESS_KEY.*pickled to a file"):
    load()
"""
    run_python("-c", program, tmp_path / "reader", **aws_variables(minio))


def in_a_spawned_pool(config):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(eval, NUMBERS, {"config": config}).result(60)


def in_multiprocess(config):
    with multiprocess.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(eval, (NUMBERS, {"config": config})).get(60)


def in_joblib(config):
    try:
        return joblib.Parallel(2, timeout=60)([joblib.delayed(eval)(NUMBERS, {"config": config})])[0]
    finally:
        joblib.externals.loky.get_reusable_executor().shutdown()


# As text, so that a new interpreter needn't import this module and torch.
NUMBERS = "__import__('objds').Reader(config)[:]['number'].tolist()"


@pytest.mark.parametrize("send", [in_a_spawned_pool, in_multiprocess, in_joblib])
def test_the_users_own_processes_connect(s3_location, send):
    assert send(saved(s3_location)) == [4, 5, 6]


@pytest.mark.slow
def test_a_broadcast_config_connects(s3_location, tmp_path):
    def read(rank):
        sent = [saved(s3_location) if rank == 0 else None]
        torch.distributed.broadcast_object_list(sent)
        return numbers(sent[0])

    assert in_group(tmp_path, 2, read) == [[4, 5, 6]] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_stores_no_key_among_its_hyperparameters(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    config = DataConfig("127.0.0.1:9", "someone", SECRET, dataset_name="d")
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path)
    trainer.fit(Model(config), torch.utils.data.DataLoader(torch.ones(2, 1)))
    (checkpoint,), (listed,) = tmp_path.rglob("*.ckpt"), tmp_path.rglob("hparams.yaml")
    assert b"127.0.0.1:9" in listed.read_bytes()
    assert SECRET.encode() not in checkpoint.read_bytes() + listed.read_bytes()
    assert Model.load_from_checkpoint(checkpoint, weights_only=False).hparams.config == config


def test_a_job_recognises_a_config_among_its_inputs_whatever_its_keys():
    config = DataConfig("127.0.0.1:9", "someone", SECRET, dataset_name="d")
    assert fingerprint_of([config]) == fingerprint_of([config.replace(secret_key="rotated")])
    assert fingerprint_of([config]) != fingerprint_of([config.replace(dataset_name="e")])
