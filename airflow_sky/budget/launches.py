"""What a task does for the run's budget on its worker: it asks before a launch, and reports what SkyPilot forgets."""

from __future__ import annotations

import time

from airflow_sky.budget.ledger import RunCosts, Spent, exchange
from airflow_sky.budget.spending import RunSpending, over_budget, period_for
from airflow_sky.client.retry import Log, best_effort
from airflow_sky.errors import SkyConfigError, SkyUnavailableError
from airflow_sky.jobs.background import BlockingCaller
from airflow_sky.jobs.cost.budget import require_price
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import MAX_RUN_COST
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.fingerprint import hash_of


async def require_budget(
    meter: Meter, plan: LaunchPlan, owner: Owner, limit: float, poll_interval: float, ask: BlockingCaller
) -> None:
    """Raise unless the run has money left, and the plan's machines have a price. Most launches need no call for it."""
    spending = RunSpending(owner)
    await spending.refresh(meter, ask, limit, period_for(poll_interval))
    if spending.costs.dollars >= limit:
        raise SkyConfigError(
            f"{over_budget(spending.costs.dollars, limit)}, so no job is launched. To go on, raise it and clear the "
            "task, or clear the task once the run has ended."
        )
    resources = [task.get("resources") for task in plan.spec.tasks]
    kind = hash_of([meter.client.conn_id, plan.pool, plan.cluster, bool(meter.jobs.cluster), resources])[:12]
    if kind not in spending.costs.priced:
        await require_price(meter, plan, owner, MAX_RUN_COST)
        await spending.share(ask, priced=kind)
    # Only through the ledger do the other tasks learn what a cluster's job costs.
    if not spending.is_whole or (spending.unshared and meter.jobs.cluster):
        raise SkyUnavailableError(f"max_run_cost cannot be enforced, so no job is launched. {spending.unshared}")


def report_cluster_job(owner: Owner, handle: JobHandle, dollars: float, log: Log) -> None:
    """Write to the ledger what a cluster's job has cost in the end."""
    with best_effort(log, "max_run_cost may lack the last seconds of this job."):
        exchange(owner, RunCosts({handle.send_id: Spent(dollars, 0.0, time.time())}))
