"""The other libraries, each set up to compute what jaxem does from the same start.

Each runs at its own default precision: gmmx and dynamax in float32. They are imported on use, so
that one may be absent and a fresh process holds only the one that it measures.
"""

import warnings
from collections.abc import Callable
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import programs
from benchmarks.timing import Stepper
from benchmarks.workloads import Workload
from jaxem import models

# They warn whenever they are stopped after a fixed number of steps.
warnings.filterwarnings("ignore", ".*did not converge", module="sklearn|stepmix")

MODULES = {
    "scikit-learn": "sklearn",
    "gmmx": "gmmx",
    "StepMix": "stepmix",
    "hmmlearn": "hmmlearn",
    "dynamax": "dynamax",
}
IN_FLOAT32 = "gmmx", "dynamax"


def installed(name: str) -> bool:
    return name not in MODULES or find_spec(MODULES[name]) is not None


def available(candidates: dict[str, Callable[..., Any]], *args: Any) -> dict[str, Any]:
    """Call each candidate whose library is installed."""
    return {name: make(*args) for name, make in candidates.items() if installed(name)}


def columns(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)


def _gaussians(work: Workload) -> tuple[np.ndarray, str, np.ndarray, np.ndarray]:
    """The data, covariance type, means and covariances, as scikit-learn spells them."""
    x, _, covariance = work.args
    means = columns(work.start["mean"])
    if x.ndim == 1:
        # All types are one model here, and the peers run this one fastest.
        return columns(x), "diag", means, columns(work.start["sd"]) ** 2
    spread = work.start["cov"] if "cov" in work.start else work.start["sd"] ** 2
    return x, covariance.replace("diagonal", "diag"), means, spread


def sklearn_mixture(work: Workload, **options: Any) -> Any:
    from sklearn.mixture import GaussianMixture

    _, kind, means, spread = _gaussians(work)
    return GaussianMixture(
        len(means),
        covariance_type=kind,
        reg_covar=0,
        weights_init=work.start["weights"],
        means_init=means,
        precisions_init=np.linalg.inv(spread) if "cov" in work.start else 1 / spread,
        **options,
    )


def sklearn_steps(work: Workload) -> Stepper:
    x = columns(work.args[0])
    return lambda count: sklearn_mixture(work, tol=0, max_iter=count).fit(x).lower_bound_ * len(x)


def gmmx_mixture(work: Workload) -> Any:
    from gmmx import GaussianMixtureModelJax

    _, kind, means, spread = _gaussians(work)
    values = map(jnp.asarray, (means, spread, work.start["weights"]))
    return GaussianMixtureModelJax.from_squeezed(*values, covariance_type=kind)


def gmmx_steps(work: Workload) -> Stepper:
    from gmmx import EMFitter

    fitter = EMFitter(reg_covar=0)

    # The body of `EMFitter.fit`, which would compile again for each step count.
    def step(mixture, x):
        mean_log_likelihood, log_resp = fitter.e_step(x, mixture)
        return fitter.m_step(x, mixture, log_resp), mean_log_likelihood * len(x)

    return _looped(step, gmmx_mixture(work), columns(work.args[0]))


def _looped(step: Callable[..., Any], start: Any, data: np.ndarray) -> Stepper:
    @jax.jit
    def run(count, start, data):
        return jax.lax.fori_loop(0, count, lambda _, last: step(last[0], data), (start, 0.0))

    on_device = jnp.asarray(data)
    return lambda count: run(count, start, on_device)[1]


def _stepmix_measurement(work: Workload) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """StepMix's name for the model, its options and its starting values."""
    suffix = "_nan" if np.isnan(work.args[0]).any() else ""
    if work.model is models.gaussian_mixture:
        _, kind, means, spread = _gaussians(work)
        options = {} if suffix else {"reg_covar": 0}
        return f"gaussian_{kind}{suffix}", options, {"means": means, "covariances": spread}
    if work.model is programs.mixed_model:
        x = {"model": "gaussian_spherical", "n_columns": 2, "reg_covar": 0}
        gaussians = {"means": work.start["mean"], "covariances": work.start["sd"] ** 2}
        values = {"x": gaussians, "items": {"pis": work.start["chance"]}}
        return {"x": x, "items": {"model": "binary", "n_columns": 3}}, {}, values
    probs = work.start["item_probs"].swapaxes(0, 1)
    _, items, levels = probs.shape
    if levels == 2:
        return "binary" + suffix, {}, {"pis": probs[..., 1]}
    sizes = {"max_n_outcomes": levels, "total_outcomes": items * levels}
    return "categorical" + suffix, {}, {"pis": columns(probs), **sizes}


def stepmix_steps(work: Workload) -> Stepper:
    from stepmix import StepMix

    x = columns(work.args[0]).astype(float)
    measurement, options, values = _stepmix_measurement(work)
    classes = work.args[1]
    weights, design = work.kwargs.get("row_weights"), work.kwargs.get("design")

    class Started(StepMix):
        # StepMix has no option for starting values.
        def _initialize_parameters(self, x, random_state):
            uniform = np.full(classes, 1 / classes)
            self.log_resp_ = np.log(uniform)[None]
            self.set_parameters(
                {"weights": uniform, "measurement": deepcopy(values), "measurement_in": x.shape[1]}
            )

    def run(count):
        model = Started(
            classes,
            measurement=measurement,
            measurement_params=options,
            max_iter=count,
            abs_tol=0,
            progress_bar=0,
            random_state=0,
        )
        if design is not None:
            model.set_params(structural="covariate", structural_params={"intercept": False})
        model.fit(x, design, sample_weight=weights)
        return model.lower_bound_ * (len(x) if weights is None else weights.sum())

    return run


def hmmlearn_chain(work: Workload, **options: Any) -> Any:
    from hmmlearn.hmm import GaussianHMM

    model = GaussianHMM(
        work.args[1], implementation="scaling", init_params="", covars_prior=0, **options
    )
    model.n_features = 1
    model.startprob_, model.transmat_ = work.start["initial"], work.start["transition"]
    model.means_, model.covars_ = columns(work.start["mean"]), columns(work.start["sd"]) ** 2
    return model


def hmmlearn_steps(work: Workload) -> Stepper:
    x, lengths = work.args[0], work.kwargs.get("lengths")
    x = (x[np.arange(x.shape[1]) < lengths[:, None]] if x.ndim == 2 else x)[:, None]

    def run(count):
        return hmmlearn_chain(work, n_iter=count, tol=-np.inf).fit(x, lengths).monitor_.history[-1]

    return run


def dynamax_chain(work: Workload) -> tuple[Any, Any, Any]:
    """The model, its parameters and their properties. Its priors can only be made weak."""
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    model = DiagonalGaussianHMM(
        work.args[1], 1, initial_probs_concentration=1.0001, transition_matrix_concentration=1.0001
    )
    start = jax.tree.map(jnp.asarray, work.start)
    return model, *model.initialize(
        initial_probs=start["initial"],
        transition_matrix=start["transition"],
        emission_means=columns(start["mean"]),
        emission_scale_diags=columns(start["sd"]),
    )


def dynamax_steps(work: Workload) -> Stepper:
    model, start, properties = dynamax_chain(work)

    # Outside `jit`, `fit_em` compiles at every call.
    def step(params, x):
        updated, objective = model.fit_em(params, properties, x, num_iters=1, verbose=False)
        return updated, objective[0] - model.log_prior(params)

    return _looped(step, start, work.args[0][..., None])


MIXTURES = {"scikit-learn": sklearn_steps, "gmmx": gmmx_steps, "StepMix": stepmix_steps}
CLASSES = {"StepMix": stepmix_steps}
CHAINS = {"hmmlearn": hmmlearn_steps, "dynamax": dynamax_steps}
