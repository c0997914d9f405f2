"""The results as Markdown tables and one chart."""

from benchmarks import peers

COLOURS = ("#1f6feb", "#0b3477", "#8c8c8c", "#e69f00", "#009e73")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def give_up_share(totals):
    return totals.give_ups / (totals.give_ups + len(totals.latencies))


def contention_table(results):
    header = [
        "Writers",
        "Retry",
        "Commits",
        "Give-ups",
        "Lost or doubled",
        "Requests per commit",
        "Commits/s",
        "p50 ms",
        "p99 ms",
    ]
    rows = [
        [
            shape,
            f"**{peer}**" if peer in peers.OURS else peer,
            len(totals.latencies),
            f"{totals.give_ups} ({give_up_share(totals):.1%})" if totals.give_ups else 0,
            totals.miscounted,
            f"{totals.cost:.2f}",
            f"{totals.rate:.0f}",
            *(f"{totals.percentile(rank) * 1000:.0f}" for rank in (50, 99)),
        ]
        for shape, by_peer in results.items()
        for peer, totals in by_peer.items()
    ]
    return table(header, rows)


def busy_table(results):
    header = [
        "Beside a busy status writer",
        "Commits",
        "Give-ups",
        "Requests per commit",
        "ms per commit",
        "Slowest ms",
    ]
    rows = [
        [
            way,
            len(totals.latencies),
            totals.give_ups,
            f"{totals.cost:.2f}",
            f"{1000 / totals.rate:.0f}",
            f"{1000 * max(totals.latencies):.0f}",
        ]
        for way, totals in results.items()
    ]
    return table(header, rows)


def targets_table(targets):
    return table(["Measure", "Result", "Target", "Met"], targets)


def figures_table(targets):
    """The figures for the manual, without those that the other two tables have already."""
    repeated = ("requests per commit", "give-ups", "lost or doubled")
    rows = [row[:2] for row in targets if not any(words in row[0].lower() for words in repeated)]
    return table(["Measure", "Result"], rows)


def at_most(what, value, limit, detail=""):
    return _target(what, value, f"at most {limit:.3g}", value <= limit, detail)


def at_least(what, value, limit, detail=""):
    return _target(what, value, f"at least {limit}", value >= limit, detail)


def _target(what, value, target, met, detail):
    figure = f"{value:.2f}" if isinstance(value, float) else str(value)
    return [what, f"{figure} ({detail})" if detail else figure, target, "yes" if met else "**no**"]


def versus(seconds):
    scale, unit = (1e3, "ms") if min(seconds) > 5e-4 else (1e6, "µs")
    return " / ".join(f"{value * scale:.1f}" for value in seconds) + f" {unit}"


def chart(results, path):
    # Imported here, so that it does not count towards the memory that is measured.
    import matplotlib
    from matplotlib.figure import Figure

    panels = {
        "Writes given up (%)": lambda totals: 100 * give_up_share(totals),
        "Requests per commit": lambda totals: totals.cost,
        "Commits per second": lambda totals: totals.rate,
    }
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    for axes, (title, value) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        for offset, (peer, colour) in enumerate(zip(peers.NAMES, COLOURS, strict=True)):
            rows = [row + 0.17 * (offset - 2) for row in range(len(results))]
            values = [value(by_peer[peer]) for by_peer in results.values()]
            bars = axes.barh(rows, values, 0.16, color=colour, label=peer)
            axes.bar_label(
                bars,
                fmt=lambda v: f"{v:.0f}" if v >= 10 or v == 0 else f"{v:.1f}",
                padding=2,
                size=8,
            )
        axes.set(
            title=title,
            yticks=range(len(results)),
            yticklabels=list(results),
            ylim=(len(results) - 0.5, -0.5),
        )
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
