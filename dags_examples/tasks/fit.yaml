resources:
  accelerators: L4

envs:
  TREES: 10

setup: |
  pip install --quiet --no-compile 'scikit-learn==1.7.*'

run: |
  python3 - <<'END'
  import os
  from pathlib import Path

  import joblib
  import numpy
  from sklearn.ensemble import RandomForestClassifier

  rows = numpy.loadtxt(Path.home() / "data/train.csv", delimiter=",")
  model = RandomForestClassifier(int(os.environ["TREES"]), random_state=0).fit(rows[:, :2], rows[:, 2])
  joblib.dump(model, Path.home() / "model.joblib")
  print(f"trained {len(model)} trees on {len(rows)} rows")
  END
