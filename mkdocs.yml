site_name: airflow-sky
site_description: Run SkyPilot jobs from Apache Airflow.
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a disk

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/linked_files.py
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/

theme:
  name: mkdocs
  highlightjs: false  # it comes from the network, so Pygments colours the code instead

markdown_extensions:
  - codehilite:
      guess_lang: false
      noclasses: true

nav:
  - Home: index.md
  - Start:
      - start/getting-started.md
      - start/concepts.md
      - start/connections.md
      - start/sandbox.md
  - Write DAGs:
      - write/jobs.md
      - write/task-files.md
      - write/functions.md
      - write/files.md
      - write/checkpoints.md
      - write/cache.md
      - write/results.md
      - write/metrics.md
      - write/sensors.md
      - write/events.md
      - write/testing.md
  - Recipes:
      - recipes/fine-tune.md
      - recipes/sweep.md
      - recipes/tracker.md
      - recipes/debug.md
      - recipes/deploy.md
  - Other compute:
      - compute/pools.md
      - compute/clusters.md
      - compute/services.md
      - compute/skylets.md
      - compute/kubernetes.md
  - Operate:
      - operate/cost.md
      - operate/limits.md
      - operate/logs.md
      - operate/web-ui.md
      - operate/guarantees.md
      - operate/troubleshooting.md
  - Reference:
      - API: reference/api.md
      - reference/subclassing.md
      - reference/versions.md
      - reference/benchmarks.md
      - repository/CHANGELOG.md
  - Contribute:
      - architecture.md
      - contributing.md
      - internals.md
