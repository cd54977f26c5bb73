"""A benchmark's results as plain data, which the tables, the JSON file and the plot all read."""

from collections.abc import Sequence
from typing import Any

from selfspec.benchmarking.results import Result, fastest, pace


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    stock, off, auto = (fastest(results, group) for group in ("stock", "off", "auto"))
    reference = [result for result in results if result.group == "stock"][-1]
    variants = {
        result.name: {
            "tokens_per_second": result.tokens_per_second,
            "over_stock": result.tokens_per_second / stock.tokens_per_second,
            "first_token_seconds": result.first_token_seconds,
            "tokens_per_round": result.stats and result.stats.tokens_per_round,
            "acceptance_rate": result.stats.acceptance_rate if result.stats and result.stats.drafted else None,
            "same_output": result.agreeing(reference),
            "by_task": result.by_task,
        }
        for result in results
    }
    tasks = {
        task: {
            "prompts": len(auto.runs_of(task)),
            "tokens_per_second": speed,
            "over_stock": speed / stock.by_task[task],
            "over_off": speed / pace(off.runs_of(task)),
            "over_off_range": auto.spread_over(off, task),
        }
        for task, speed in auto.by_task.items()
        if task in stock.by_task and task in off.by_task
    }
    groups = dict.fromkeys(result.group for result in results if result is not auto)
    return {
        "prompts": len(auto.runs),
        "stock": stock.name,
        "reference": reference.name,
        "contestants": variants,
        "auto_by_task": tasks,
        "auto_over": {group: auto.tokens_per_second / fastest(results, group).tokens_per_second for group in groups},
    }
