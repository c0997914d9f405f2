site_name: kconflict
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - writes.md
  - logging.md
  - kopf.md
  - custom-loops.md
  - testing.md
  - telemetry.md
  - benchmarks.md
  - api.md
  - architecture.md
