"""The Markdown report: for each setting, the speed-ups and then every figure."""

from statistics import geometric_mean

from benchmarks.readers import READERS, is_ours
from benchmarks.report.results import Result, grouped, metrics_in


def markdown(results: list[Result]) -> str:
    blocks = []
    for setting, chosen in grouped(results, "setting").items():
        blocks += [f"## {setting}", "; ".join(grouped(chosen, "host")), *_speed_ups(chosen), _figures(chosen)]
        blocks += ["\n".join(_failures(chosen))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def speed_up(ours: Result, results: list[Result]) -> float | None:
    """Against the fastest other reader on the same engine, for this job."""
    peers = [
        each["seconds"]
        for each in results
        if each["job"] == ours["job"]
        and "seconds" in each
        and not is_ours(each["reader"])
        and READERS[each["reader"]].engine == READERS[ours["reader"]].engine
    ]
    return min(peers) / ours["seconds"] if peers and "seconds" in ours else None


def _speed_ups(results: list[Result]) -> list[str]:
    jobs, rows = list(grouped(results, "job")), []
    for reader, own in grouped((each for each in results if is_ours(each["reader"])), "reader").items():
        ratios = {each["job"]: ratio for each in own if (ratio := speed_up(each, results))}
        if ratios:
            cells = {each["job"]: "failed" for each in own if "error" in each}
            cells |= {job: f"{ratio:.2f}x" for job, ratio in ratios.items()}
            mean = f"{geometric_mean(ratios.values()):.2f}x"
            mean += f" ({len(ratios)} of {len(jobs)} jobs)" if len(ratios) < len(jobs) else ""
            rows.append([reader, READERS[reader].engine, *(cells.get(job, "") for job in jobs), mean])
    title = "Speed-up against the fastest other reader on the same engine, job by job:"
    return [title, _table(["reader", "engine", *jobs, "geometric mean"], rows)] if rows else []


def _figures(results: list[Result]) -> str:
    metrics, rows = metrics_in(results), []
    for job, chosen in grouped(results, "job").items():
        for each in chosen:
            cells = [metric.show(each[metric.key]) if metric.key in each else "" for metric in metrics]
            rows.append([job, each["reader"], cells[0] or "failed", *cells[1:]])
    return _table(["job", "reader", *(metric.title for metric in metrics)], rows)


def _failures(results: list[Result]) -> list[str]:
    failed = [each for each in results if "error" in each]
    return [f"- {each['reader']} on {each['job']}: {' '.join(each['error'].split())}" for each in failed]


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Two columns of names, then figures. Padded, so that it reads well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if n < 2 else ":") for n, width in enumerate(widths)]

    def line(cells: list[str]) -> str:
        padded = (f"{cell:{'<' if n < 2 else '>'}{widths[n]}}" for n, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
