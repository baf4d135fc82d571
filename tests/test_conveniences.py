"""Pickles, copies, the threads of `select`, and the progress bar."""

import copy
import io
import pickle
import subprocess
import sys
import threading

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxem
from jaxem import models
from jaxem.reporting import progress
from support import KEY, Y, assert_params, plain_em, run

START = {"mean": [1.0, 7.0]}
OFFSETS = np.arange(4.0)
FAMILY = dist.Normal


def with_globals(x):
    level = numpyro.param("level", 0.0)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", FAMILY(level + OFFSETS, 1.0), obs=x)


def test_a_fit_opens_whole_in_another_process():
    counts = np.random.default_rng(0).poisson(np.tile(np.repeat([1, 8], 5), (3, 2)))
    fit = run(models.poisson_hmm, counts, 2, lengths=[20, 9, 14])
    script = """
import pickle, sys
fit = pickle.load(sys.stdin.buffer)
pickle.dump((fit, fit.posterior("state"), fit.bic), sys.stdout.buffer)"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(fit), stdout=subprocess.PIPE, check=True
    )
    back, posterior, bic = pickle.loads(done.stdout)
    assert_params(back.params, fit.params, rtol=0)
    np.testing.assert_array_equal(posterior, fit.posterior("state"))
    assert (bic, back.status, back.message) == (fit.bic, fit.status, fit.message)


def test_batched_sharded_and_dataless_fits_can_be_pickled():
    mesh = jax.make_mesh((1,), ("rows",))
    em = jaxem.EM(models.gaussian_mixture, init_params=START, num_starts=1, mesh=mesh)
    whole, parts = em.run(KEY, Y, 2), em.run_batches(KEY, [(Y[:150], 2), (Y[150:], 2)])
    for fit in (whole, parts):
        assert pickle.loads(pickle.dumps(fit)).bic == pytest.approx(whole.bic)
    with pytest.raises(jaxem.ModelError, match="with_data"):
        pickle.loads(pickle.dumps(parts)).decode()
    refit = pickle.loads(pickle.dumps(whole.refit(np.ones(400))))
    assert refit.with_data(Y, 2).log_likelihood == pytest.approx(whole.log_likelihood)

    sets = np.stack([Y, Y[::-1]])
    fits = jax.vmap(lambda x: whole.with_data(x, 2))(sets)
    second = jax.tree.map(lambda leaf: leaf[1], pickle.loads(pickle.dumps(fits)))
    np.testing.assert_array_equal(second.decode()["component"], sets[1] > 4)


def test_a_pickle_keeps_closed_over_arrays_and_refuses_a_changed_model(monkeypatch):
    fit = run(with_globals, np.array([1.0, 3, 2, 6]))
    saved = pickle.dumps(fit)
    monkeypatch.setitem(globals(), "OFFSETS", 5 * OFFSETS)
    loaded = pickle.loads(saved).pointwise_log_likelihood()
    np.testing.assert_array_equal(loaded, fit.pointwise_log_likelihood())
    monkeypatch.setitem(globals(), "FAMILY", dist.Cauchy)
    with pytest.raises(jaxem.ModelError, match="changed"):
        pickle.loads(saved)


def test_a_fit_cannot_be_changed_through_its_arrays_and_so_is_its_own_copy():
    fit = run(models.gaussian_mixture, Y, 2)
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        arrays = each.params["mean"], each.log_likelihood, each.history, each.sample_size
        for array in (*arrays, each.args[0], each.posterior("component")):
            with pytest.raises(ValueError, match="read-only"):
                array += 1
    assert copy.copy(fit) is copy.deepcopy(fit) is fit


def mixtures(**options):
    return {k: jaxem.EM(lambda x, k=k: models.gaussian_mixture(x, k), **options) for k in (1, 2)}


def test_select_keeps_the_callers_settings_and_cannot_be_transformed():
    with jax.enable_x64(True):
        assert isinstance(jaxem.select(mixtures(), KEY, Y).fits[2].params["mean"], jax.Array)
    with pytest.raises(ValueError, match="transformed"):
        jax.jit(lambda x: jaxem.select(mixtures(), KEY, x).best)(Y)


def test_select_does_not_rank_a_saddle():
    with pytest.warns(jaxem.ConvergenceWarning, match="saddle"):
        assert list(jaxem.select(mixtures(num_starts=1), KEY, Y).failures) == [2]


def test_an_interrupted_select_leaves_nothing_running():
    def interrupted(x):
        raise KeyboardInterrupt

    endless = plain_em(lambda x: models.gaussian_mixture(x, 2), 10**7, START)
    with pytest.raises(KeyboardInterrupt):
        jaxem.select({"first": interrupted, "second": endless}, KEY, Y)
    assert not [each for each in threading.enumerate() if each.name.startswith("ThreadPool")]


def test_no_observations_give_no_number():
    fit = run(models.gaussian_mixture, Y, 2)
    assert fit.refit(np.zeros(400)).status == jaxem.Status.NOT_FINITE
    assert np.isnan(fit.with_data(np.nan * Y, 2).bic)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_default_bar_stays_out_of_a_log(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    plain_em(models.gaussian_mixture, 3, START).run(KEY, Y, 2)
    assert capsys.readouterr() == ("", "")
    jaxem.EM(models.gaussian_mixture, progress_bar=True).run(KEY, Y, 2)
    assert "passes" in capsys.readouterr().err


def test_in_a_terminal_the_bar_has_a_line_to_itself(monkeypatch):
    screen = Terminal()
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(sys, "stderr", screen)
    print("fitting", end="")
    plain_em(models.gaussian_mixture, 3, START).run(KEY, Y, 2)
    print("done")
    first, second = screen.getvalue().split("\n")[:2]
    *_, last_bar, blanks, after = second.split("\r")
    assert (first, after) == ("fitting", "done")
    assert "passes" in last_bar
    assert blanks == " " * len(last_bar)
