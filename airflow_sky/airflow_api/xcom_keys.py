"""The keys of the XComs that the provider keeps for itself. They are stored formats."""

SUMMARY_KEY = "summary"  # this one is for users too
RECORD_KEY = "_sky_job"  # a `TaskRecord`
REPLAY_KEY = "_sky_replay"  # a packed `Replay`
LINK_KEY = "_sky_link"  # the job's page in SkyPilot's dashboard
CURSOR_KEY = "_sky_log_cursor"  # how much of the job's log a trigger has copied
SEEN_KEY = "_sky_seen"  # a list of `JobSnapshot`s that were made while the task waited, or as it was stopped
MARKS_KEY = "_sky_log_marks"  # since when a trigger has seen the job print nothing
METRICS_KEY = "_sky_metrics"  # the history of the job's metrics
SENSED_KEY = "_sky_sensed"  # the job that a scheduled sensor has found by its name. A hash of that is appended.
RESULTS_KEY = "_sky_results"  # the results that a trigger has read. The id of the launch request is appended.
