site_name: kconflict
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - adopting.md
  - writes.md
  - fewer-conflicts.md
  - logging.md
  - kopf.md
  - custom-loops.md
  - testing.md
  - telemetry.md
  - benchmarks.md
  - api.md
  - architecture.md
  - changelog.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            inherited_members: true
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
            docstring_options:
              # A private base class or an overload holds some of the types.
              warn_missing_types: false
