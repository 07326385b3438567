resources:
  cpus: 4+

envs:
  RUN: null  # the DAG supplies it

run: |
  echo "preparing the data for $RUN"
  seq 1000 | awk '{ total += $1 } END { print NR " rows, sum " total }'
