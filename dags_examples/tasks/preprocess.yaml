resources:
  cpus: 4+

envs:
  RUN: null  # the DAG supplies it

run: |
  echo "preparing the data for $RUN"
  mkdir -p ~/data
  # Points in a square, labelled by whether they are inside a circle.
  points='BEGIN { srand(seed); while (rows--) { x = 2 * rand() - 1; y = 2 * rand() - 1; print x "," y "," (x * x + y * y < 0.6) } }'
  awk -v seed=1 -v rows=800 "$points" > ~/data/train.csv
  awk -v seed=2 -v rows=200 "$points" > ~/data/test.csv
  echo "$(cat ~/data/*.csv | wc -l) rows"
