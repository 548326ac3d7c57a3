"""Samples the posterior of a linear regression by stochastic gradient Langevin dynamics, in JAX.

    python examples/sgld.py                                 # in a temporary folder
    python examples/sgld.py s3://objds/examples/regression  # with AWS_ENDPOINT_URL and the keys set

The sampler runs in one compiled scan, which fetches its own superbatches. The evaluation counts each test row
once, though the batch size doesn't divide their number.
"""

import argparse
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import objds.jax
from objds import DataConfig, Reader

WEIGHTS, NOISE = np.array([1.5, -2.0, 0.5]), 0.5
STEPS, BURN_IN, STEP_SIZE = 4000, 1000, 1e-5


def observations(rows):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, len(WEIGHTS)))
    y = x @ WEIGHTS + NOISE * random.normal(size=rows)
    return {"inputs": {"x": x.astype("float32")}, "y": y.astype("float32")}


def squared_errors(weights, batch):
    return (batch["inputs"]["x"] @ weights - batch["y"]) ** 2


def sample(train):
    def energy(weights, batch):
        likelihood = train.rows * squared_errors(weights, batch).mean() / (2 * NOISE**2)
        return likelihood + (weights**2).sum() / 2

    init, next_batch, release = train.functional()

    def step(carry, key):
        weights, state = carry
        state, (batch, _) = next_batch(state)
        weights -= STEP_SIZE * jax.grad(energy)(weights, batch)
        weights += (2 * STEP_SIZE) ** 0.5 * jax.random.normal(key, weights.shape)
        return (weights, state), weights

    start = jnp.zeros(len(WEIGHTS)), init()
    _, samples = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), STEPS))
    samples.block_until_ready()
    release()
    return samples[BURN_IN:]


def evaluate(weights, stream):
    """The mean squared error over exactly one epoch, and how many rows that was."""
    init, next_batch, release = stream.functional()

    def step(state, _):
        state, (batch, mask) = next_batch(state)
        return state, (jnp.where(mask, squared_errors(weights, batch), 0).sum(), mask.sum())

    _, (errors, counts) = jax.lax.scan(step, init(), length=stream.steps_per_epoch)
    error, count = float(errors.sum()), int(counts.sum())
    release()
    return error / count, count


def main(url):
    config = DataConfig.from_url(url)
    objds.jax.save(config, observations(2003), refresh=True)
    train, _, test = objds.jax.split_batches(
        Reader(config), 128, "random", train_ratio=0.8, val_ratio=0, superbatch=100
    )
    samples = sample(train)
    print("posterior mean", *(f"{weight:.3f}" for weight in samples.mean(0)))
    print("posterior deviation", *(f"{deviation:.3f}" for deviation in samples.std(0)))
    error, count = evaluate(samples.mean(0), test)
    print(f"test error {error:.4f} over {count} of {test.rows} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", nargs="?", help="where to keep the data; what is there is replaced")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().url or f"{folder}/regression")
