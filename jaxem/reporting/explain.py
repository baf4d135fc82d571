"""The derived algorithm, in words."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from jaxem.estep.schedule import Step
from jaxem.mstep.rules import RULES
from jaxem.mstep.updates import Update
from jaxem.passes.plan import Part, Plan
from jaxem.program.layout import latent_axis
from jaxem.program.roles import Role
from jaxem.terms.base import Term

_NUMERICAL = {
    "least squares": "closed form, by weighted least squares. Q is a quadratic in it, so one "
    "linear solve finds the maximum",
    "statistics": "numerical, on the statistics. Newton's method maximises Q without another "
    "look at the rows",
    "rows": "numerical, on the rows. Each pass sums the gradient and curvature of Q, and one "
    "Newton step is taken, shortened if it overshoots",
    "gradient": "numerical, by the gradient. There are too many values for Newton's method, so "
    "each step follows the gradient of Q, scaled by the curvature that earlier steps have shown",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """Reads as a derivation.

    `roles[name]` is a site's role. `updates[name]` has `closed_form`, `method` and `reason`.
    """

    roles: dict[str, Role]
    updates: dict[str, Update]
    text: str

    def __repr__(self) -> str:
        return self.text


def explain(plan: Plan) -> Explanation:
    priors = [f"the {p.distribution} log density at {p.name!r}" for p in plan.description.priors]
    sections = {
        "Sites": [f"{name!r}: {role}." for name, role in plan.description.roles.items()],
        "Objective": [
            "The log-likelihood, with every latent summed out"
            + (f", plus {' and '.join(priors)}." if priors else ".")
        ],
        "E-step: the posterior of the latents at the current parameters": [
            _elimination(part, step) for part in plan.parts for step in part.schedule.steps
        ]
        or ["There is no discrete latent, so every responsibility is 1."],
        "Expected statistics: sums over the rows, each weighted by its responsibility": list(
            dict.fromkeys(_statistics(term) for term in plan.terms if not term.site.hidden)
        ),
        "M-step: maximise Q, the expected log joint density under that posterior": [
            "Q plus the posterior's entropy lies below the objective and touches it at the "
            "current parameters, so raising Q cannot lower the objective. Q sees the data only "
            "through the statistics above. That is why its maximum often looks like a recount: "
            "it is the ordinary estimate, from expected counts in place of observed ones.",
            *(line for pair in plan.updates.items() for line in _update(*pair)),
        ],
    }
    wrap = textwrap.TextWrapper(96, "  - ", "    ").fill
    text = "\n\n".join("\n".join([title, *map(wrap, lines)]) for title, lines in sections.items())
    return Explanation(dict(plan.description.roles), plan.updates, text)


def _elimination(part: Part, step: Step) -> str:
    members = [
        m
        for m in part.group.members
        if m.site.role == "latent" and latent_axis(m.own) in step.latents
    ]
    names = " and ".join(
        f"{m.own.name if m.site.hidden else m.site.name!r} ({m.own.settings['size']} values)"
        for m in members
    )
    if step.chain:
        return f"{names}: a Markov chain, summed over every path by forward-backward."
    sites = dict.fromkeys(repr(t.site.name) for t in part.terms if step.latents[0] in t.latents)
    when = {"first": ", at the first step", "rest": ", at later steps"}.get(
        members[0].site.step, ""
    )
    return (
        f"{names}{when}: for each value, multiply the densities of {', '.join(sites)}, and divide "
        "by the total. These are its responsibilities."
    )


def _statistics(term: Term) -> str:
    site, family = term.site, term.site.family
    given = sorted(
        {
            repr(z.name)
            for z in term.factor.placed.latents
            if z.name != site.name or z.settings["step"] == "previous"
        }
    )
    split = f", for each value of {' and '.join(given)}" if given else ""
    split += " and of the data's index" if term.factor.keys and given else ""
    if not term.parameters:
        sums = "none needed, since it has no parameter"
    elif term.factor.kind == "rows" or family is None:
        sums = f"the gradient{'' if term.factor.is_wide else ' and curvature'} of its log density"
    else:
        sums = (
            family.expectations
            + (", and their products with the covariates" if term.factor.design else "")
            + split
        )
    return f"{site.name!r} ({site.distribution}): {sums}."


def _update(name: str, update: Update) -> Iterator[str]:
    if update.method == "unused":
        yield f"{name!r}: left as declared, since {update.reason}."
    elif update.uses:
        use = update.uses[0]
        link = {
            "logits": ", as logits",
            "precision_matrix": ", inverted",
            "scale_tril": ", as its Cholesky factor",
            0.5: "; then its square root",
        }
        form = link.get(
            use.link,
            "" if use.link == 1 or isinstance(use.link, str) else f"; to the power {use.link:g}",
        )
        prior = (
            f" The {update.prior.distribution} prior adds pseudo-data to both sums."
            if update.prior
            else ""
        )
        formula = RULES[use.quantity].formula + form
        yield f"{name!r}: closed form = {formula}. Why: {update.reason}.{prior}"
    else:
        yield f"{name!r}: {_NUMERICAL[update.method]}. No ratio gives it, as {update.reason}."
