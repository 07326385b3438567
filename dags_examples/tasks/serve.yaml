service:
  readiness_probe: /
  replicas: 1

resources:
  ports: 8080

setup: |
  pip install --quiet --no-compile 'scikit-learn==1.7.*'

run: |
  python3 - <<'END'
  import json
  from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
  from pathlib import Path

  import joblib

  model = joblib.load(Path.home() / "model.joblib")

  class Handler(BaseHTTPRequestHandler):
      def do_GET(self):
          self.reply("ready")

      def do_POST(self):
          rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
          self.reply([int(label) for label in model.predict(rows)])

      def reply(self, value):
          self.send_response(200)
          self.end_headers()
          self.wfile.write(json.dumps(value).encode())

  ThreadingHTTPServer(("0.0.0.0", 8080), Handler).serve_forever()
  END
