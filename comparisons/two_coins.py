"""The two coins of Do and Batzoglou (2008), worked line by line.

python comparisons/two_coins.py
"""

import numpy as np

import jaxem
from cases import CASES
from output import heading, panels, print_table, save


def main():
    case = CASES["two_coins"]
    heads, tosses = case.args
    em, start = jaxem.EM(case.model), {"prob": np.array([0.6, 0.5])}
    heading("The algorithm, as derived from the program")
    print(em.explain(heads, tosses))

    heading("E-step at (0.6, 0.5): share each round's tosses between the coins")
    fit = em.at(start, heads, tosses)
    shares = np.asarray(fit.posterior("component"))
    counts = shares[:, :, None] * np.column_stack([heads, tosses - heads])[:, None]
    rows = [
        [f"{h} H {tosses - h} T", *(f"{p:.3f}" for p in share), *(f"{n:.1f}" for n in count.flat)]
        for h, share, count in zip(heads, shares, counts, strict=True)
    ]
    totals = counts.sum(0)
    rows.append(["total", "", "", *(f"{n:.1f}" for n in totals.flat)])
    print_table(["round", "P(A)", "P(B)", "A heads", "A tails", "B heads", "B tails"], rows)

    heading("M-step: each coin's share of heads, which maximises the lower bound")
    state, _ = em.update(jaxem.EMState(start), heads, tosses)
    for coin, (h, t), own in zip("AB", totals, em.get_params(state)["prob"], strict=True):
        print(f"{coin}: {h:.1f} / ({h:.1f} + {t:.1f}) = {h / (h + t):.3f}; jaxem has {own:.3f}")

    heading("Ten steps: the bound rises to its top, and the log-likelihood is above that")
    rows, now = [[0, *(f"{p:.3f}" for p in start["prob"]), "", f"{fit.log_likelihood:.6f}"]], fit
    for step in range(1, 11):
        params = em.get_params(em.update(jaxem.EMState(now.params), heads, tosses)[0])
        top, now = now.lower_bound(params), em.at(params, heads, tosses)
        biases = (f"{p:.3f}" for p in params["prob"])
        rows.append([step, *biases, f"{top:.6f}", f"{now.log_likelihood:.6f}"])
    print_table(["step", "A", "B", "top of the bound", "log-likelihood"], rows)

    figure, ax = panels(1, 6.4, 4.2)
    jaxem.plot.bound(fit, start, ax=ax)
    save(figure, "two_coins_bound")


if __name__ == "__main__":
    main()
