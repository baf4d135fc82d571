"""A site's log density on a block of rows, and the statistics that summarise it."""

from collections.abc import Collection

from jaxem.families.gaussian import Gaussian
from jaxem.program.factors import Factor
from jaxem.support.tables import Axis, Sizes
from jaxem.terms.base import Term
from jaxem.terms.general import General
from jaxem.terms.levels import Levels
from jaxem.terms.linear import Linear
from jaxem.terms.normal import Normal


def term_of(factor: Factor, sizes: Sizes, kept: Collection[Axis]) -> Term:
    if factor.kind == "rows":
        return General(factor, sizes, kept)
    if isinstance(factor.site.family, Gaussian):
        return Normal(factor, sizes, kept)
    term = Levels(factor, sizes, kept)
    return term if term.is_quicker else Linear(factor, sizes, kept)
