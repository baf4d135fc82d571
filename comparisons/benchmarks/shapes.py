"""Shapes beside the usual ones: many levels, ragged sequences, long format, many parameters."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import jaxem
from benchmarks import passes, peers
from benchmarks.rows import JAXEM, Cases, Result, Row, against_peers
from benchmarks.timing import Stepper, fresh, peak_megabytes, per_pass, warm
from benchmarks.workloads import KEY, Workload, gaussian_hmm, gaussian_mixture, scaled
from jaxem import models


def _simplex(name: str, *shape: int) -> jax.Array:
    return numpyro.param(name, jnp.full(shape, 1 / shape[-1]), constraint=constraints.simplex)


def _normalised(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(-1, keepdims=True)


def _draw(rng: np.random.Generator, probs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """One level from each of these rows of `probs`."""
    edges = (probs.cumsum(1) + np.arange(len(probs))[:, None]).ravel()
    return np.searchsorted(edges, rows + rng.random(rows.shape)) % probs.shape[1]


def topic_model(document, word, num_documents, num_words, num_topics):
    mixing, topics = (
        _simplex("mixing", num_documents, num_topics),
        _simplex("topics", num_topics, num_words),
    )
    with numpyro.plate("tokens", len(word)):
        topic = numpyro.sample("topic", dist.Categorical(mixing[document]))
        numpyro.sample("word", dist.Categorical(topics[topic]), obs=word)


def topics(tokens: int, words: int, count: int) -> Workload:
    rng, documents = np.random.default_rng(0), tokens // 100
    document = np.arange(tokens) * documents // tokens
    topic = _draw(rng, rng.dirichlet(np.full(count, 0.2), documents), document)
    word = _draw(rng, rng.dirichlet(np.full(words, 0.1), count), topic)
    shapes = {"mixing": (documents, count), "topics": (count, words)}
    start = {name: _normalised(rng.uniform(1, 2, shape)) for name, shape in shapes.items()}
    return Workload(topic_model, (document, word, documents, words, count), start)


def numpy_topics(work: Workload) -> Stepper:
    document, word, documents, words, _ = work.args

    def run(count: int) -> float:
        mixing, by_word = work.start["mixing"], work.start["topics"].T
        for _ in range(count):
            joint = mixing[document] * by_word[word]
            total = joint.sum(1)
            shares = (joint / total[:, None]).T
            mixing = _normalised(np.stack([np.bincount(document, s, documents) for s in shares], 1))
            by_word = _normalised(np.stack([np.bincount(word, s, words) for s in shares])).T.copy()
        return np.log(total).sum()

    return run


def alignment_model(source, target, num_words):
    """IBM model 1: each target word translates one of the words of its source sentence."""
    table, (tokens, length) = _simplex("table", num_words, num_words), source.shape
    with numpyro.plate("tokens", tokens):
        place = numpyro.sample("place", dist.Categorical(jnp.full(length, 1 / length)))
        word = jnp.take_along_axis(source, place[:, None], 1)[:, 0]
        numpyro.sample("target", dist.Categorical(table[word]), obs=target)


def alignment(tokens: int, words: int, length: int) -> Workload:
    rng = np.random.default_rng(0)
    source = np.repeat(rng.integers(words, size=(tokens // length + 1, length)), length, 0)[:tokens]
    chosen = source[np.arange(tokens), rng.integers(length, size=tokens)]
    target = _draw(rng, rng.dirichlet(np.full(words, 0.005), words), chosen)
    start = {"table": np.full((words, words), 1 / words)}
    return Workload(alignment_model, (source, target, words), start)


def numpy_alignment(work: Workload) -> Stepper:
    source, target, words = work.args
    pairs = source * words + target[:, None]

    def run(count: int) -> float:
        table = work.start["table"]
        for _ in range(count):
            joint = table.ravel()[pairs]
            total = joint.sum(1)
            counts = np.bincount(pairs.ravel(), (joint / total[:, None]).ravel(), words**2)
            table = _normalised(counts.reshape(words, words))
        return np.log(total / source.shape[1]).sum()

    return run


def raters(items: int, count: int, classes: int) -> Workload:
    """Long format, in no order: five ratings an item on average."""
    rng = np.random.default_rng(0)
    item, rater = rng.integers(items, size=5 * items), rng.integers(count, size=5 * items)
    truth = rng.integers(classes, size=items)[item]
    rating = np.where(rng.random(len(item)) < 0.6, truth, rng.integers(classes, size=len(item)))
    return Workload(models.dawid_skene, (item, rater, rating, items, count, classes))


def numpy_raters(work: Workload) -> Stepper:
    item, rater, rating, items, raters, classes = work.args
    cell = rater * classes + rating

    def run(count: int) -> float:
        weights = np.full(classes, 1 / classes)
        confusion = np.tile(0.5 * np.eye(classes) + 0.5 / classes, (raters, 1, 1)).swapaxes(0, 1)
        for _ in range(count):
            logs = np.log(np.maximum(confusion, 1e-300)).reshape(classes, -1)
            joint = np.stack([np.bincount(item, each[cell], items) for each in logs])
            peak = joint.max(0)
            joint = weights[:, None] * np.exp(joint - peak)
            shares = joint / joint.sum(0)
            counts = [np.bincount(cell, each[item], raters * classes) for each in shares]
            weights, confusion = shares.mean(1), _normalised(np.reshape(counts, confusion.shape))
        return (peak + np.log(joint.sum(0))).sum()

    return run


def ragged(lengths: np.ndarray, states: int, is_stacked: bool) -> Workload:
    whole = gaussian_hmm(1, int(lengths.sum()), states)
    x = whole.args[0]
    if is_stacked:
        x = np.zeros((len(lengths), lengths.max()))
        x[np.arange(lengths.max()) < lengths[:, None]] = whole.args[0]
    return Workload(whole.model, (x, states), whole.start, {"lengths": lengths})


def _layers(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return jnp.tanh(jnp.tanh(x @ weights["first"]) @ weights["second"]) @ weights["last"]


def gated_model(x, y, weights):
    logits, count = _layers(numpyro.param("gate", weights), x), weights["last"].shape[1]
    mean = numpyro.param("mean", jnp.arange(count) * 3.0)
    sd = numpyro.param("sd", jnp.ones(count), constraint=constraints.positive)
    with numpyro.plate("rows", len(y)):
        expert = numpyro.sample("expert", dist.Categorical(logits=logits))
        numpyro.sample("y", dist.Normal(mean[expert], sd[expert]), obs=y)


def gated(rows: int, hidden: int, inputs: int = 12, count: int = 4) -> Workload:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, inputs))
    y = 3.0 * (np.sin(x[:, :count] * 2) + rng.gumbel(size=(rows, count)) / 3).argmax(1)
    shapes = {"first": (inputs, hidden), "second": (hidden, hidden), "last": (hidden, count)}
    weights = {name: rng.normal(size=shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    return Workload(gated_model, (x, y + rng.normal(size=rows), weights))


def _network(rows: int, hidden: int) -> Iterator[Row]:
    work = gated(rows, hidden)
    x, y, weights = work.args

    @jax.jit
    @jax.grad
    def gradient(params, x, y):
        log_weights = jax.nn.log_softmax(_layers(params["gate"], x))
        joint = log_weights + jax.scipy.stats.norm.logpdf(y[:, None], params["mean"], params["sd"])
        return jax.nn.logsumexp(joint, 1).sum()

    ours = per_pass({JAXEM: work.steps})[JAXEM].figure
    with jax.enable_x64(True):
        params = {"gate": weights, "mean": np.arange(4) * 3.0, "sd": np.ones(4)}
        theirs = warm(partial(gradient, *jax.device_put((params, x, y)))).figure
    yield Row("pass", ours, "one gradient", theirs, baseline=True)


def _default_fit(work: Workload) -> float:
    return jaxem.EM(work.model, progress_bar=False).run(KEY, *work.args).log_likelihood


def _peak(make: Callable[[], Workload]) -> float:
    _default_fit(make())
    return peak_megabytes()


def _many_components(rows: int, dims: int, count: int) -> Iterator[Row]:
    make = partial(gaussian_mixture, rows, dims, count, "diagonal", 10.0)
    work = make()
    results: dict[str, Result] = {JAXEM: warm(partial(_default_fit, work))}
    answers = ""
    if peers.installed("scikit-learn"):
        from sklearn.mixture import GaussianMixture

        x, peer = work.args[0], GaussianMixture(count, covariance_type="diag", random_state=0)
        results["scikit-learn"] = warm(lambda: peer.fit(x).lower_bound_ * len(x))
        answers = f"{results[JAXEM].answer - results['scikit-learn'].answer:+.0f}"
    yield against_peers("default fit", results, answers=answers)
    yield Row("peak memory", fresh(_peak, make), unit="MB")


def cases(scale: float) -> Cases:
    size, rng = partial(scaled, scale=scale, least=3_000), np.random.default_rng(0)

    def beside_numpy(peer: Callable[[Workload], Stepper], make: Callable[..., Workload], *sizes):
        return partial(passes.measure, partial(make, *sizes), {"NumPy": peer})

    found = {}
    for tokens, words, count in (size(60_000), 8_000, 10), (size(900_000), 30_000, 25):
        name = f"topics, {tokens:,} tokens of {words:,} words K={count}"
        found[name] = beside_numpy(numpy_topics, topics, tokens, words, count)
    for tokens, words in (size(80_000), 500), (size(300_000), 2_000):
        name = f"alignment, {tokens:,} tokens of {words:,} words"
        found[name] = beside_numpy(numpy_alignment, alignment, tokens, words, 15)
    name = f"long format, {size(150_000):,} items and 3,000 raters"
    found[name] = beside_numpy(numpy_raters, raters, size(150_000), 3_000, 5)
    profiles = {
        "one long among short": (np.r_[rng.integers(20, 90, size(1_200, least=60)), 6_000], 4),
        "lognormal lengths": (np.ceil(rng.lognormal(4.5, 1.3, size(700, least=60))).astype(int), 9),
    }
    for name, (lengths, states) in profiles.items():
        for form in "padded", "end to end":
            make = partial(ragged, lengths, states, form == "padded")
            rival = {"hmmlearn": peers.hmmlearn_steps}
            found[f"ragged, {name}, {form}, K={states}"] = partial(passes.measure, make, rival)
    for rows, hidden in (size(5_000), 32), (size(30_000), 120):
        found[f"network of width {hidden} N={rows:,}"] = partial(_network, rows, hidden)
    rows = size(20_000)
    found[f"128 components N={rows:,} D=96"] = partial(_many_components, rows, 96, 128)
    return found
