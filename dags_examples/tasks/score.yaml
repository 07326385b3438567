resources:
  accelerators: L4

run: |
  python3 - <<'END'
  import json
  from pathlib import Path

  import joblib
  import numpy

  rows = numpy.loadtxt(Path.home() / "data/test.csv", delimiter=",")
  accuracy = joblib.load(Path.home() / "model.joblib").score(rows[:, :2], rows[:, 2])
  print("::sky-result::" + json.dumps({"accuracy": accuracy}))
  print(f"accuracy {accuracy:.0%} on {len(rows)} rows")
  END
