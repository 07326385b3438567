"""The baseline: SkyPilot's own SDK, one process for each task. It runs in the sandbox's Python, on loopback only."""

import json
import resource
import sys
import time


def loopback_only(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0] if event == "socket.connect" else None
    if host not in (None, "127.0.0.1", "localhost"):
        raise OSError(f"the baseline may not reach {host}")


def main(action, *arguments):
    sys.addaudithook(loopback_only)
    started = time.monotonic()
    import sky

    if action == "watch":
        job_id, interval, polls = map(int, arguments)
        print("ready", flush=True)
        sys.stdin.readline()
        for _ in range(polls):
            due = time.monotonic() + interval
            assert sky.get(
                sky.jobs.queue_v2(refresh=False, all_users=True, job_ids=[job_id], fields=["job_id", "status"])
            )[0]
            time.sleep(max(0, due - time.monotonic()))
    else:
        # The reply holds a pickle of the controller's cloud, and this Python lacks the stock tier's.
        sky.server.requests.serializers.decoders.decode_handle = lambda data: None
        job_ids, _ = sky.get(sky.jobs.launch(sky.Task(run=arguments[0])))
        assert sky.jobs.tail_logs(job_id=job_ids[0], follow=True) == 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    cpu = usage.ru_utime + usage.ru_stime
    print(json.dumps({"wall": time.monotonic() - started, "cpu": cpu, "memory": usage.ru_maxrss / 1e3}))


if __name__ == "__main__":
    main(*sys.argv[1:])
