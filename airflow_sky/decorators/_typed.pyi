import os
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any, overload

from airflow.sdk.bases.decorator import FParams, FReturn, Task, TaskDecorator
from airflow.sdk.definitions.decorators import TaskDecoratorCollection

class _TaskWithSky(TaskDecoratorCollection):
    @overload
    def sky(
        self,
        *,
        requirements: str | Sequence[str] | None = None,
        python_version: str | None = None,
        index_urls_from_connection_ids: str | Collection[str] | None = None,
        include: Sequence[str | os.PathLike[str]] | None = None,
        multiple_outputs: bool | None = None,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: str | Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        credentials: Mapping[str, str] | None = None,
        sky_resources: Mapping[str, Any] | None = None,
        num_nodes: int | str | None = None,
        base_dir: str | os.PathLike[str] | None = None,
        env_file: str | os.PathLike[str] | None = None,
        workdir: str | os.PathLike[str] | Mapping[str, str] | None = None,
        sky_config: Mapping[str, Any] | None = None,
        ignore_changes: Collection[str] | None = None,
        render_yaml: bool = False,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, str] | None = None,
        cache: str | None = None,
        sky_pool: str | None = None,
        num_jobs: int | str | None = None,
        job_name_prefix: str | None = None,
        wait_for_completion: bool = True,
        wait_for_cleanup: bool = True,
        deferrable: bool = False,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        run_timeout: float | timedelta | None = None,
        no_output_timeout: float | timedelta | None = None,
        max_cost: float | str | None = None,
        max_recoveries: int | None = None,
        fallbacks: Sequence[Mapping[str, Any]] | None = None,
        slow_start_after: float | timedelta = 900,
        on_slow_start_callback: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        skip_on_exit_code: int | Collection[int] | None = None,
        logs: str = "auto",
        expect_result: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> TaskDecorator:
        """Run the function as a SkyPilot managed job. The task returns what the function returns.

        .. code-block:: python

            @task.sky(sky_resources={"accelerators": "L4:1"}, requirements=["numpy"])
            def mean(values):
                import numpy

                return numpy.mean(values)

        :param requirements: The packages that the function needs: the lines of a requirements file, as a list or as
            text. A line that ends in ``.txt`` is the path of such a file. (templated)
        :param python_version: The Python to run in, such as ``"3.12"``. The default is the image's.
        :param index_urls_from_connection_ids: Connections whose host is a package index's URL. The first replaces the
            default index, and the others are added to it. (templated)
        :param include: More files to send with the function, as files, folders or patterns from the DAG file's folder.
        :param multiple_outputs: Push each key of the returned dict as an XCom of its own, as ``@task`` does.
        :param yaml_file: A SkyPilot task file, as a path or a URL. It gives everything but ``run``, which is the
            function. (templated)
        :param spec: Instead of a file: a task as a dict, or YAML text. (templated)
        :param envs: Environment variables. They override those of the file. (templated)
        :param secrets: Like ``envs``, but masked in logs and never stored by Airflow. Give each one as a reference,
            such as ``"{{ var.value.hf_token }}"``.
        :param credentials: Airflow connections whose cloud credentials are passed on as secrets, as ``{"aws":
            conn_id, "gcp": conn_id}``. (templated)
        :param sky_resources: Overrides for the ``resources`` of the task, such as ``{"accelerators": "H100:1"}``.
            (templated)
        :param num_nodes: Overrides the ``num_nodes`` of the task. (templated)
        :param base_dir: The folder in which the task's relative paths start. The default is the folder of the task
            file, or for a spec that of the DAG file. (templated)
        :param env_file: A dotenv file, given like ``yaml_file``. Its variables override those of the task, and ``envs``
            override them. One that the task lists as a secret stays a secret. (templated)
        :param workdir: Overrides the task's ``workdir``: a folder, from the DAG file's folder, or ``{"url": ..., "ref":
            ...}`` for git. (templated)
        :param sky_config: SkyPilot's settings for this launch, as the CLI's ``--config`` gives them, such as
            ``{"kubernetes.provision_timeout": 600}``. They override the task's ``config`` and the connection's.
            (templated)
        :param ignore_changes: The names of what does not matter to ``cache``, such as ``["/checkpoints"]``. A name is a
            mount's or an input's path, an image, ``"workdir"`` for git, a pool, a secret or a variable of the run.
            (templated)
        :param render_yaml: Render ``yaml_file`` as a Jinja template.
        :param inputs: What to fetch before ``run`` starts, as ``{path: url}``. A URL is another task's output, or any
            ``s3://``, ``gs://`` or ``file://`` URL. A list of URLs goes to the names ``0``, ``1`` and so on
            under the path. (templated)
        :param outputs: The files or folders to save in the connection's store when ``run`` succeeds, as ``{name:
            path}``. Each one's URL is in the XCom ``outputs.<name>``. (templated)
        :param cache: A version text, such as ``"v1"``. The task then launches no job if an earlier success had the same
            version and was made of the same content, and returns that one's result and outputs. (templated)
        :param sky_pool: The SkyPilot pool to run on. The job can then have no ``setup`` and no mounts. (templated)
        :param num_jobs: Launch this many copies of the job in one request, each with its own ``SKYPILOT_JOB_RANK``.
            The task then returns a list. (templated)
        :param job_name_prefix: The readable part of the job's name. The default is made of the DAG's id and the
            task's id. (templated)
        :param wait_for_completion: If False, the task ends as soon as the job is launched, and the job runs on.
        :param wait_for_cleanup: If False, the task ends when the job has ended and its log is read, while SkyPilot
            takes the job's cluster down. The task then does not fail if that fails, and its ``cost`` lacks that time.
        :param deferrable: Wait in the triggerer, and free the worker.
        :param poll_interval: Seconds between two checks of the job's status.
        :param start_timeout: Cancel the job, and fail, if it has not started this many seconds after its launch.
        :param run_timeout: Cancel the job, and fail, when it has run for this many seconds. Waits for machines do not
            count.
        :param no_output_timeout: Cancel the job, and fail, when it has printed nothing for this many seconds. It does
            not go with ``logs="off"``.
        :param max_cost: Cancel the job, and fail with no retry, when the task's tries have cost this many dollars.
            (templated)
        :param max_recoveries: Cancel the job, and fail, when it needs more recoveries than this.
        :param fallbacks: Overrides for a retry, by how the earlier jobs ended, such as ``[{"on": 137, "sky_resources":
            {"memory": "64+"}}]``. ``on`` is an exit code, ``"no_capacity"`` or ``"preempted"``, or a list of those. A
            fallback can set ``sky_resources``, ``num_nodes`` and ``envs``. (templated)
        :param slow_start_after: Seconds after which a job that has not started is reported to
            ``on_slow_start_callback``.
        :param on_slow_start_callback: A function or a notifier, or a list of them. It is called once with the task's
            context, in which ``reason`` says why the job waits. The job is not cancelled.
        :param skip_on_exit_code: Exit codes of the job's command that skip the task.
        :param logs: When the job's output is copied to the task's log: ``live``, ``final`` (at the job's end), or
            ``auto``. That is ``final`` for mapped tasks and ranks, and otherwise ``live`` within ``[skypilot]
            live_logs``. It cannot be ``off``.
        :param expect_result: This is not needed: a function's return value is always expected.
        :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
        :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
        :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
        :param sky_conn_id: A connection of type ``skypilot``. (templated)
        """

    @overload
    def sky(self, python_callable: Callable[FParams, FReturn]) -> Task[FParams, FReturn]: ...

task: _TaskWithSky
