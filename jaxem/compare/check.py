"""Run the three checks, and reach a verdict."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxem.checking.relabel import align
from jaxem.compare import thresholds
from jaxem.compare.density import Density
from jaxem.compare.nuts import PRIORS, count_divergences, run_nuts
from jaxem.compare.program import Program
from jaxem.compare.record import Arrays, CannotCheck
from jaxem.compare.report import Comparison, Row, Verdict, summarise
from jaxem.compare.space import Space
from jaxem.compare.surface import Peak
from jaxem.compare.terrain import Terrain
from jaxem.fit import Fit
from jaxem.support.arrays import result

_EARLY = "EM stopped early: gradient ascent from its answer"
_SADDLE = "EM's answer is level, but a saddle or a plateau: gradient ascent from beside it"
_POORER = "EM's answer is a poorer local optimum: gradient ascent from another start"


def compare(
    fit: Any,
    key: jax.Array,
    *,
    num_starts: int = 16,
    num_warmup: int = 500,
    num_samples: int = 1000,
    num_chains: int = 4,
) -> Comparison:
    """Check a fit against gradient ascent and NUTS on the same program, in float64.

    The fit disagrees if NumPyro's densities give another objective at its parameters, or if
    gradient ascent reaches a higher maximum. It agrees if neither happens and it lies within the
    posterior of a sampler that has mixed. Otherwise, and for a program that cannot be checked,
    the verdict is "cannot tell". The reason is given in every case.

    Args:
        fit: what `EM.run` or `EM.at` returned.
        key: a JAX random key.
        num_starts: random starts for gradient ascent, besides EM's answer and the declared values.
        num_warmup: NUTS warm-up steps for each chain.
        num_samples: NUTS draws for each chain. With 0, the verdict rests on the other two checks.
        num_chains: at least 2.
    """
    if min(num_starts, num_warmup, num_samples) < 0 or 0 < num_samples < 4 or num_chains < 2:
        raise ValueError(
            "compare needs num_starts >= 0, num_warmup >= 0, num_chains >= 2, "
            "and num_samples either 0 or at least 4."
        )
    if isinstance(fit, Fit):
        fit._require_unchanged()
    # Far starts and long steps overflow as a matter of course.
    with jax.enable_x64(True), np.errstate(all="ignore"):
        try:
            check = _Check(fit, key)
            found = check.by_objective() or check.by_search(
                num_starts, num_warmup, num_samples, num_chains
            )
        except CannotCheck as error:
            reason = f"The fit cannot be checked: {error}."
            return Comparison("cannot tell", reason, float(fit.objective))
    return replace(found, map_params=result(found.map_params), samples=result(found.samples))


class _Check:
    """One comparison: the recomputed objective first, then what needs its gradient."""

    def __init__(self, fit: Any, key: jax.Array):
        self.reported = float(fit.objective)
        self.is_collapsed = "collapsed" in str(fit.status).lower()
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(fit.params)]
        if not np.isfinite(self.reported) or not all(np.isfinite(x).all() for x in leaves):
            raise CannotCheck("its objective or its parameters are not finite")
        self.key, seed = jax.random.split(key)
        self.rng = np.random.default_rng(np.asarray(jax.random.key_data(seed)))
        self.program = program = Program(fit.model, fit.args, fit.kwargs, fit.params)
        params = program.params
        self.space = space = Space(program.outline, params)
        self.params = {name: params[name] for name in space.priors}
        self.declared = self.params | {
            name: np.broadcast_to(value, params[name].shape)
            for name, value in program.outline.declared.items()
        }
        self.density = Density(program, [self.params, space.nearby(self.params, self.rng)])
        self.jacobian = fit.em.jacobian
        self.evaluate = jax.jit(lambda params: (self._objective(params), space.contains(params)))
        self.objective = float(self.evaluate(self.params)[0])
        if not np.isfinite(self.objective):
            sites = "".join(f", at site '{name}'" for name in self.density.faulty_sites[:1])
            raise CannotCheck(f"NumPyro's density is {self.objective} at its parameters{sites}")
        single = any(leaf.dtype.itemsize < 8 for leaf in leaves)
        size = abs(self.objective) + self.density.num_observations
        self.rounding = size * (thresholds.FLOAT32_ERROR if single else thresholds.FLOAT64_ERROR)
        resolved = self.rounding if single else size * thresholds.FLOAT64_GAIN
        self.min_gain = max(thresholds.MIN_GAIN, resolved)

    def by_objective(self) -> Comparison | None:
        """The result, where the objective alone settles it."""
        if abs(self.objective - self.reported) > self.rounding:
            reason = (
                f"EM reports an objective of {self.reported:.6f}, but NumPyro's densities give "
                f"{self.objective:.6f} at the same parameters."
            )
            return Comparison("disagrees", reason, self.reported, self.objective)
        if self.is_collapsed:
            reason = "The objective matches, but the fit collapsed: there is no maximum to compare."
            return Comparison("cannot tell", reason, self.reported, self.objective)
        if not self.space.size:
            reason = "The objective matches, and the program has no free parameters."
            return Comparison("agrees", reason, self.reported, self.objective)
        if self.space.size > thresholds.MAX_COORDINATES:
            reason = (
                f"The objective matches, but {self.space.size:,} free values are past the limit of "
                f"{thresholds.MAX_COORDINATES:,} for the other checks."
            )
            return Comparison("cannot tell", reason, self.reported, self.objective)
        return None

    def by_search(self, num_starts: int, warmup: int, samples: int, chains: int) -> Comparison:
        space = self.space
        terrain = Terrain(
            self.density, self._objective, space, self.params, self._within_space, self.rng
        )
        starts = [space.unconstrain(self.declared), *(terrain.far() for _ in range(num_starts))]
        mcmc, draws, divergences = None, {}, 0
        if samples:
            mcmc = run_nuts(self.key, terrain, warmup, samples, chains)
            divergences = count_divergences(mcmc)
            raw = jax.device_get(mcmc.get_samples(group_by_chain=True))
            draws = {name: np.concatenate(raw[name]) for name in self.params}
            draws = self._aligned(draws, terrain)
            # The sampler may have wandered to a higher hill.
            some = [_draw(draws, i) for i in range(0, chains * samples, thresholds.THINNING)]
            starts.append(space.unconstrain(max(some, key=lambda p: float(self.evaluate(p)[0]))))

        peak, objection, set_aside = self._ascend(terrain, starts)
        best = {name: value[None] for name, value in space.constrain(peak.free).items()}
        map_params = _draw(self._aligned(best, terrain), 0)
        by_chain = {name: x.reshape(chains, samples, *x.shape[1:]) for name, x in draws.items()}
        beside_fit = (space.wound(each, self.params) for each in (map_params, by_chain))
        rows = summarise(self.params, *beside_fit)
        verdict, reason = _sampler_verdict(rows, divergences, chains * samples)
        if objection:
            verdict, reason = "disagrees", objection
        if set_aside:
            reason += (
                " Ascents that kept rising without reaching a maximum, as when a component "
                f"collapses, were set aside ({set_aside})."
            )
        return Comparison(
            verdict,
            reason,
            self.reported,
            self.objective,
            map_objective=peak.value,
            map_params={name: self.program.unpacked(name, x) for name, x in map_params.items()},
            samples={name: self.program.unpacked(name, x) for name, x in draws.items()},
            mcmc=mcmc,
            divergences=divergences,
            priors={name: PRIORS[kind] for name, kind in space.priors.items()},
            rows=rows,
        )

    def _objective(self, params: Arrays) -> jax.Array:
        return self.density(params) + (self.space.numpyro_jacobian(params) if self.jacobian else 0)

    def _aligned(self, stacks: Arrays, terrain: Terrain) -> Arrays:
        """Stacks of parameters with the fit's labels, matching angles around their circle."""
        wound = self.space.wound
        aligned = align(wound(stacks), wound(self.params), terrain.symmetries)
        return wound(aligned, dict.fromkeys(aligned, 0.0))

    def _within_space(self, params: Arrays) -> float:
        value, inside = self.evaluate(params)
        return float(value) if inside else np.nan

    def _ascend(self, terrain: Terrain, far: list[np.ndarray]) -> tuple[Peak, str, int]:
        """The best maximum, what speaks against the fit, and how many ascents found no maximum."""
        surface, steps = terrain.surface, terrain.steps
        best, faults, set_aside = surface.climb(terrain.fitted, steps), [], 0
        if best.value > self.objective + self.min_gain:
            is_level = surface.slope(terrain.fitted, steps) < thresholds.LEVEL_SLOPE
            faults.append((_SADDLE if is_level else _EARLY, best.value))
        near = [terrain.near(thresholds.NEAR_STEPS) for _ in range(thresholds.NUM_NEAR_STARTS)]
        for starts, fault in ((near, _SADDLE), (far, _POORER)):
            peaks = [surface.climb(start, steps) for start in starts]
            for peak in sorted(peaks, key=lambda peak: -peak.value):
                if peak.value <= max(best.value, self.objective) + self.min_gain:
                    break
                if (settled := surface.settle(peak)) is None:
                    set_aside += 1
                else:
                    best = settled
                    faults.append((fault, best.value))
        if not faults:
            return best, "", set_aside
        fault, reached = faults[0]
        return best, f"{fault} reaches {reached:.6f}, above EM's {self.objective:.6f}.", set_aside


def _draw(draws: Arrays, index: int) -> Arrays:
    return {name: value[index, ...] for name, value in draws.items()}


def _sampler_verdict(rows: list[Row], divergences: int, num_draws: int) -> tuple[Verdict, str]:
    """The verdict on a fit that has passed the other checks.

    A mode may lie far from the posterior's mass, so NUTS alone never proves a fit wrong.
    """
    passed = "The objective matches and gradient ascent finds no higher maximum"
    if not num_draws:
        return "agrees", f"{passed}; NUTS was not run."
    moving = [row for row in rows if not np.isnan(row.r_hat)]
    if not moving:
        return "cannot tell", f"{passed}, but NUTS did not move."
    unmixed = max(moving, key=lambda row: row.r_hat)
    slowest = min(moving, key=lambda row: row.effective_size)
    farthest = max(moving, key=lambda row: abs(row.em - row.mean) / row.sd)
    distance = abs(farthest.em - farthest.mean) / farthest.sd
    if unmixed.r_hat > thresholds.MAX_R_HAT:
        doubt = f"its chains have not mixed (r-hat {unmixed.r_hat:.2f} for {unmixed.name})"
    elif slowest.effective_size < thresholds.MIN_EFFECTIVE_SIZE:
        doubt = f"it has {slowest.effective_size:.0f} effective draws of {slowest.name}"
    elif divergences > thresholds.MAX_DIVERGENT * num_draws:
        doubt = f"{divergences} of its {num_draws} transitions diverged"
    elif distance > thresholds.MAX_DISTANCE:
        return "cannot tell", (
            f"{passed}, but the posterior's mass lies elsewhere: {farthest.name} is "
            f"{distance:.1f} standard deviations from its mean."
        )
    else:
        return "agrees", (
            f"{passed}; every estimate is within {distance:.1f} standard deviations of its "
            "posterior mean."
        )
    return "cannot tell", (
        f"{passed}, but NUTS cannot confirm it: {doubt}. Raise num_warmup and num_samples, or "
        "give the parameters priors."
    )
