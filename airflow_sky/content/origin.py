"""Says what a job is made of, for the choice whether a cleared task goes on from its checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from airflow_sky.content.description import without_variables
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.checkpoints import Origin
from airflow_sky.spec.fingerprint import Description, hash_of

# These say where a job runs, and not what it computes. An image is a part of its own.
_OF_THE_PLACE = ("`resources`", "sky_config", "the connection", "the credentials", "the references of the secrets")


def with_origin(
    plan: LaunchPlan, execution_id: str, of_the_try: Collection[str], describe: Callable[[LaunchPlan], Description]
) -> LaunchPlan:
    """Give a pinned plan's checkpoint its origin, if it has one. ``of_the_try`` is as in `TemplateNotes`."""
    spec, files = plan.spec, plan.spec.files
    if not (files and files.checkpoint):
        return plan
    envs = {name for task in spec.tasks for name in task.get("envs", {})}
    varying = {name for name in envs if name in spec.run_envs or {"envs", f"envs {name}"}.intersection(of_the_try)}
    function = spec.function and replace(spec.function, parts=_stable(spec.function.parts, plan), parts_of_try={})
    found = describe(replace(plan, spec=replace(without_variables(spec, varying), function=function)))
    origin = Origin(
        execution_id,
        hash_of([plan.arguments, {path: str(it) for path, it in files.inputs.items()}]),
        {name: it for name, it in found.parts.items() if name.partition(" of stage ")[0] not in _OF_THE_PLACE},
        sorted(found.ignored),
        list(map(str, found.unseen)),
    )
    return replace(plan, spec=replace(spec, files=replace(files, checkpoint=replace(files.checkpoint, origin=origin))))


def _stable(parts: Mapping[str, object], plan: LaunchPlan) -> dict[str, object]:
    """Return a function's parts with only those of its arguments that are the same in each try."""
    given = {name: it for name, it in plan.arguments.items() if name.startswith("op_")}
    return {**parts, "args": None, "kwargs": None, "arguments": given}
