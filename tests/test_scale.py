"""Blocks, fast forms, batches and devices all give the answer that a plain computation gives."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxem
from jaxem import models
from jaxem.program.read import Model, read
from support import KEY, assert_params, compilations, forward_backward, plain_em, run

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=20_011)
NOISE = RNG.normal(size=(len(LABELS), 2)) @ [[1, 0.5], [0, 1]]
CENTRES = np.array([[0.0, 0], [4, 1], [1, 5]])
X = CENTRES[LABELS] + NOISE
START = {"weights": np.ones(3) / 3, "mean": CENTRES + 0.5, "cov": np.tile(np.eye(2), (3, 1, 1))}


@pytest.mark.parametrize("separation", [1, 1e7], ids=["fast form", "careful form"])
def test_a_blocked_step_equals_the_textbook_step(separation):
    x, means = separation * CENTRES[LABELS] + NOISE, separation * CENTRES + 0.5
    em = plain_em(models.gaussian_mixture, 1, START | {"mean": means})
    joint = np.stack([stats.multivariate_normal(mean).logpdf(x) for mean in means], 1) - np.log(3)
    shares = special.softmax(joint, 1)
    expected = {
        "weights": shares.mean(0),
        "mean": shares.T @ x / shares.sum(0)[:, None],
        "cov": np.array([np.cov(x.T, aweights=w, ddof=0) for w in shares.T]),
    }
    fit = em.run(KEY, x, 3)
    assert_params(fit.params, expected, rtol=1e-8, atol=1e-8)
    assert fit.history[0] == pytest.approx(special.logsumexp(joint, 1).sum(), rel=1e-12)
    np.testing.assert_allclose(
        em.at(em.init_params, x, 3).posterior("component"), shares, atol=1e-12
    )


@pytest.mark.parametrize(
    ("transition", "rate"),
    [
        ([[0.9, 0.1], [0.2, 0.8]], [2.0, 6.0]),
        ([[0.9999, 0.0001], [0.0001, 0.9999]], [3.99, 4.01]),
        ([[0.999, 0.001], [0.0, 1.0]], [2.0, 6.0]),
    ],
    ids=["forgets quickly", "forgets slowly", "underflows"],
)
def test_a_long_chain_cut_into_pieces_equals_the_plain_recursion(transition, rate):
    counts = np.random.default_rng(1).poisson(np.repeat([2, 6, 2, 6], 1251))[1:]
    start = {"initial": np.array([0.5, 0.5]), "transition": np.array(transition), "rate": rate}
    with np.errstate(divide="ignore"):
        logs = np.log(start["initial"]), np.log(transition)
    total, states, moves = forward_backward(*logs, stats.poisson.logpmf(counts[:, None], rate))
    em = jaxem.EM(models.poisson_hmm)
    fit = em.at(start, counts, 2)
    assert fit.log_likelihood == pytest.approx(total, rel=1e-12)
    np.testing.assert_allclose(fit.posterior("state"), states, atol=1e-8)
    stepped = em.update(jaxem.EMState(start), counts, 2)[0].params
    np.testing.assert_allclose(stepped["transition"], moves / moves.sum(1)[:, None], atol=1e-8)


def test_batches_of_any_sizes_from_a_mapped_file_give_the_in_memory_answer(tmp_path):
    np.save(tmp_path / "x.npy", X[np.argsort(LABELS)])
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    batches = [(part, 3) for part in np.split(mapped, [7000, 7001, 7001, 9000, 14_500])]
    em = jaxem.EM(models.gaussian_mixture, init_params=START)
    with compilations() as names:
        fit = em.run_batches(KEY, batches)
    whole = em.run(KEY, X, 3)
    assert names.count("jit(e_step)") == 1
    assert_params(fit.params, whole.params, atol=1e-6)
    assert fit.bic == pytest.approx(whole.bic, abs=1e-8)
    assert_params(fit.standard_errors(), whole.standard_errors(), rtol=1e-5)
    steps = plain_em(models.gaussian_mixture, 5, START)
    assert_params(steps.run_batches(KEY, batches).params, steps.run(KEY, X, 3).params, atol=1e-10)
    with pytest.raises(jaxem.ModelError, match="with_data"):
        fit.posterior("component")
    with pytest.raises(jaxem.DataError, match="one-shot"):
        em.run_batches(KEY, iter(batches))


def test_a_batch_is_one_call_of_the_model_and_the_prior_counts_once():
    def model(x):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Normal(mean, 1), obs=x - 1)

    fit = jaxem.EM(model).run_batches(KEY, [(np.array([1.0, 2, 6]),), (np.array([7.0, 9]),)])
    assert fit.params["mean"] == pytest.approx((1 + 5 + 6 + 8) / (5 + 1))
    assert fit.standard_errors()["mean"] == pytest.approx((5 + 1) ** -0.5)


def test_the_search_on_a_subsample_does_not_lose_a_rare_category():
    answers = (RNG.random((20_011, 5)) < np.where(LABELS[:, None], 0.8, 0.2)).astype(int)
    answers[12_345, 0] = 2
    fit = run(models.latent_class, answers, 2, 3)
    assert fit.converged
    np.testing.assert_allclose(np.sort(fit.params["weights"]), [1 / 3, 2 / 3], atol=0.02)


WORKER = """
import json, sys
import jax, numpy as np

folder, address, count, index = sys.argv[1:]
if int(count) > 1:
    jax.distributed.initialize(
        address, int(count), int(index),
        cluster_detection_method="deactivate", coordinator_bind_address=address,
    )
import jaxem

mesh, key = jax.make_mesh((jax.device_count(),), ("rows",)), jax.random.key(0)
start, x = dict(np.load(f"{folder}/start.npz")), np.load(f"{folder}/x.npy")
own = np.split(x, [7000] * (int(count) - 1))[int(index)]
em = jaxem.EM(jaxem.models.gaussian_mixture, init_params=start, num_starts=1, mesh=mesh)
fits = {
    "whole": em.run(key, x, 3),
    "whole batches": em.run_batches(key, [(x[:7000], 3), (x[7000:], 3)]),
    "own rows": em.run(key, own, num_components=3),
    "own batches": em.run_batches(key, [(part, 3) for part in np.array_split(own, 2 + int(index))]),
}
answers = {name: fit.params | {"bic": fit.bic} for name, fit in fits.items()}
answers["errors"] = fits["own rows"].standard_errors()
answers["searched"] = jaxem.EM(em.model, mesh=mesh).run(key, own, 3).log_likelihood
try:
    em.run(key, own + (np.inf if int(index) == int(count) - 1 else 0), 3)
except jaxem.DataError as error:
    answers["refusal"] = str(error)
try:
    closed = jaxem.EM(lambda: em.model(own, 3), init_params=start, num_starts=1, mesh=mesh)
    answers["closure"] = closed.run(key).log_likelihood
except jaxem.DataError as error:
    answers["closure"] = str(error)
print(json.dumps(jax.tree.map(lambda value: np.asarray(value).tolist(), answers)))
"""


@pytest.mark.parametrize(("processes", "devices"), [(1, 3), (2, 2)])
def test_devices_and_processes_give_the_in_memory_answer(tmp_path, processes, devices):
    np.save(tmp_path / "x.npy", X[np.argsort(LABELS)])  # so that no process sees every cluster
    np.savez(tmp_path / "start.npz", **START)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", WORKER, tmp_path, address, str(processes)]
    workers = [
        subprocess.Popen([*command, str(i)], env=settings, stdout=subprocess.PIPE, text=True)
        for i in range(processes)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    whole = jaxem.EM(models.gaussian_mixture, init_params=START, num_starts=1).run(KEY, X, 3)
    for output in outputs:
        answers = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        for name in "whole", "whole batches", "own rows", "own batches":
            assert_params(answers[name], whole.params | {"bic": whole.bic}, atol=1e-8, rtol=1e-12)
        assert_params(answers["errors"], whole.standard_errors(), rtol=1e-6)
        assert answers["searched"] == pytest.approx(whole.log_likelihood, abs=1e-7)
        assert "must be finite" in answers["refusal"]
        if processes > 1:
            assert "closes over arrays that differ" in answers["closure"]
        else:
            assert answers["closure"] == pytest.approx(whole.log_likelihood)


CACHED = """
import sys
import jax, numpy as np, jaxem

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
counts = np.arange(60).reshape(3, 20) % 7
jaxem.EM(jaxem.models.poisson_hmm).run(jax.random.key(0), counts, 2, lengths=[20, 9, 14])
"""


def test_a_second_process_finds_everything_in_the_persistent_cache(tmp_path):
    entries = []
    for seed in "12":
        settings = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", CACHED, tmp_path], env=settings, check=True)
        entries.append(sorted(path.name for path in tmp_path.iterdir()))
    assert entries[0]
    assert entries[1] == entries[0]


def test_reading_a_model_builds_no_matrix_for_each_row():
    x = np.broadcast_to(np.float32(0), (10**8, 64))  # a matrix a row would take terabytes
    program, _ = read(Model(models.gaussian_mixture), (x, 3), {})
    assert program.unpack()[1][1].shape == (10**8,)
    with pytest.raises(ValueError, match="invalid"):
        dist.Normal(0, -1)  # NumPyro's own validation is back on
