"""The cluster examples, run as users run them, and Lightning's own checkpoints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from objds.torch import DataLoader, Dataset
from tests.support.minio import free_port
from tests.support.numbered import numbers_in, save_numbered

EXAMPLES = Path(__file__).parents[2] / "examples"
TWICE = "Each row was trained on between 2 and 2 times"


@pytest.fixture
def url(s3_location):
    return f"s3://{s3_location['bucket']}/{s3_location['prefix']}/points"


@pytest.fixture
def run(minio, tmp_path):
    def run(example, *arguments, ranks=None):
        variables = {
            "AWS_ENDPOINT_URL": minio.url,
            "AWS_ACCESS_KEY_ID": minio.access_key,
            "AWS_SECRET_ACCESS_KEY": minio.secret_key,
            "OMP_NUM_THREADS": "1",
        }
        if sys.platform == "linux":
            variables["GLOO_SOCKET_IFNAME"] = "lo"
        torchrun = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            f"--master-port={free_port()}",
        ]
        command = [sys.executable, *(torchrun if ranks else []), EXAMPLES / example, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=200
        )

    return run


@pytest.mark.slow
def test_ddp_is_killed_and_resumes_on_more_ranks(run, url):
    killed = run("ddp.py", "--url", url, "--kill-at-step=45", ranks=2)
    assert killed.returncode and "SIGKILL" in killed.stderr, killed.stderr
    resumed = run("ddp.py", "--url", url, ranks=3)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step 40 on 3 ranks" in resumed.stdout and TWICE in resumed.stdout
    assert not list(Path(os.environ["OBJDS_CACHE"]).glob("*/*/data/*"))


@pytest.mark.slow
def test_a_language_model_resumes_with_the_same_losses_on_more_ranks(run, url):
    def steps(result):
        found = re.findall(r"Step (\d+): loss (\S+) on (\d+) tokens", result.stdout)
        return {int(step): (float(loss), int(tokens)) for step, loss, tokens in found}

    prepared = run("language_model.py", "prepare", "--url", url)
    assert prepared.returncode == 0, prepared.stderr
    killed = run("language_model.py", "train", "--url", url, "--steps=30", "--kill-at-step=18", ranks=2)
    assert killed.returncode and "SIGKILL" in killed.stderr, killed.stderr
    resumed = run("language_model.py", "train", "--url", url, "--steps=30", ranks=3)
    assert resumed.returncode == 0 and "Warning" not in resumed.stderr, resumed.stderr
    before, after = steps(killed), steps(resumed)
    assert list(after) == list(range(11, 31))
    for step in range(11, 18):
        assert after[step] == pytest.approx(before[step], abs=0.002)
    assert after[30][0] < 0.7 * before[1][0]


@pytest.mark.slow
def test_a_chat_model_is_killed_on_two_ranks_and_learns_its_answers_on_one(run, url):
    pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")
    prepared = run("chat_model.py", "prepare", "--url", url)
    assert prepared.returncode == 0, prepared.stderr
    killed = run("chat_model.py", "train", "--url", url, "--kill-at-step=70", ranks=2)
    assert killed.returncode and "SIGKILL" in killed.stderr, killed.stderr
    resumed = run("chat_model.py", "train", "--url", url)
    assert re.search("checkpoint-50: .* 12 of 12 answers right", resumed.stdout), (
        resumed.stdout + resumed.stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(("example", "ranks"), [("ddp_lightning.py", None), ("ddp_accelerate.py", 2)])
def test_frameworks_do_not_split_the_rows_again(run, url, example, ranks):
    result = run(example, url, ranks=ranks)
    assert result.returncode == 0 and TWICE in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "saved", [{"every_n_train_steps": 2}, {"every_n_epochs": 1}], ids=["steps", "epochs"]
)
def test_lightning_resumes_from_each_of_its_checkpoints(folder_location, tmp_path, saved):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.seen = []

        def training_step(self, batch):
            self.seen += numbers_in([batch])
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(callbacks, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        trainer.fit(model := Model(), DataLoader(dataset, 10, shuffle=True), ckpt_path=checkpoint)
        return model.seen

    dataset = Dataset(save_numbered(folder_location, 40, 10))
    whole = fit([lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saved)])
    plain = DataLoader(dataset, 10, shuffle=True)
    assert whole == numbers_in(plain) + numbers_in(plain) + numbers_in(plain)
    for step in (2, 4, 6, 8) if "every_n_train_steps" in saved else (4, 8):
        assert fit([], tmp_path / f"step={step}.ckpt") == whole[step:], step
