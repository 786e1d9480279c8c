"""What each contender's bytes cost in loss: a small transformer under AdamW, and a CNN under momentum SGD."""

from __future__ import annotations

import argparse
from statistics import mean

from grace_dl.bench import comparison, fashion_mnist, kept_runs, outputs, plots, rivals
from grace_dl.bench.comparison import EVERY_STEP, EVERY_TENTH, OVERLAP
from grace_dl.bench.kept_runs import Setup
from grace_dl.bench.outputs import Row, Rows
from grace_dl.bench.rate_search import Search
from grace_dl.errors import GraceError
from grace_dl.local_ranks import positive
from grace_dl.table import table

#: What each workload is judged by.
_MEASURES = {"transformer": "loss", "cnn": "accuracy"}
#: The transformer's targets: how many times less is sent, and by ranks the percent of loss above dense.
_TARGETS: dict[str, tuple[int, dict[int, float]]] = {
    EVERY_STEP: (220, {2: 1.5, 4: 2}),
    EVERY_TENTH: (800, {2: 3, 4: 4}),
    EVERY_TENTH + OVERLAP: (800, {2: 3, 4: 4}),
}
_POINTS_BELOW_DENSE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    comparison.add_arguments(parser)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=list(_MEASURES),
        default=list(_MEASURES),
        help="the models to train (default: both)",
    )
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=positive,
        default=[2],
        metavar="N",
        help="the numbers of ranks to train on (default: 2)",
    )
    parser.add_argument(
        "--images", default=fashion_mnist.DEBIAN_FOLDER, metavar="FOLDER", help="where Fashion-MNIST's IDX files are"
    )
    outputs.add_arguments(parser, "loss against bytes sent")


def _verdict(row: Row) -> Row:
    if row["method"] not in _TARGETS or row["steps"] != comparison.STEPS:
        return {}
    if row["workload"] == "cnn":
        return {"target": f"within {_POINTS_BELOW_DENSE} points", "met": row["against_dense"] >= -_POINTS_BELOW_DENSE}
    saving, percents = _TARGETS[row["method"]]
    if row["ranks"] not in percents:
        return {}
    met = row["saving"] >= saving and row["against_dense"] <= 1 + percents[row["ranks"]] / 100
    return {"target": f"{saving} times less, within {percents[row['ranks']]:g}%", "met": met}


def summarise(setup: Setup, search: Search, methods: list[str]) -> Rows:
    """A contender is compared with dense on the seeds that both have."""
    measure, rows = _MEASURES[setup.workload], []
    dense = {run["seed"]: run[measure] for run in search.at_best_rate(rivals.DDP)}
    for method in methods:
        runs = [run for run in search.at_best_rate(method) if run["seed"] in dense]
        if runs:
            values, sent = [run[measure] for run in runs], mean(run["sent_bytes"] for run in runs)
            own, of_dense = mean(values), mean(dense[run["seed"]] for run in runs)
            row = {**setup._asdict(), "method": method, "rate": runs[0]["rate"], "measure": measure, "values": values}
            row["against_dense"] = own / of_dense if measure == "loss" else own - of_dense
            row.update(bytes_a_step=sent / setup.steps, saving=runs[0]["dense_bytes"] / max(sent, 1))
            row["rates_tried"] = [(run["rate"], run[measure]) for run in search.tried(method)]
            rows.append({**row, **_verdict(row), "runs": runs})
    return rows


def report(rows: Rows) -> str:
    of_loss = rows[0]["measure"] == "loss"
    value, against = ("{:.3f}", "{:.3f}") if of_loss else ("{:.2f}", "{:+.2f}")
    cells = [
        [
            row["method"],
            f"{row['rate']:g}",
            str(len(row["values"])),
            value.format(mean(row["values"])),
            f"{value} to {value}".format(min(row["values"]), max(row["values"])),
            against.format(row["against_dense"]),
            f"{row['bytes_a_step'] / 1000:.2f}",
            f"{row['saving']:,.1f}",
            *outputs.verdict(row),
        ]
        for row in rows
    ]
    mean_of, compared = ("validation loss", "times dense") if of_loss else ("test accuracy, %", "against dense")
    header = ["method", "rate", "seeds", mean_of, "range", compared, "kB a step", "times less", "target", "verdict"]
    return table(header, cells)


def run(args: argparse.Namespace) -> int:
    comparison.check(args)
    outputs.default_to(args, args.out / "quality")
    data = {"transformer": args.data, "cnn": args.images}
    checksums = {workload: kept_runs.checksum(workload, data[workload]) for workload in args.workloads}
    rows: Rows = []
    for workload, checksum in checksums.items():
        for ranks in dict.fromkeys(args.ranks):
            setup = Setup(workload, ranks, comparison.steps(args), checksum)
            found = summarise(setup, comparison.train(args, setup, data[workload]), comparison.contenders(args))
            if found:
                print(f"\nThe {setup}, after {setup.steps} steps\n\n{report(found)}", flush=True)
                rows += found
                outputs.save(args, {"quality": rows})
    if not rows:
        raise GraceError(
            f"{args.out} lacks the uncompressed runs for these options. Pass --resume in place of --no-training."
        )
    if args.plot:
        plots.quality(rows, args.plot)
    return 0
