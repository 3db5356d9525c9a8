site_name: safeort
site_description: ONNX Runtime and OpenVINO sessions that can't take your application down
strict: true
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/

theme:
  name: readthedocs
  navigation_depth: 3

nav:
  - Introduction: index.md
  - Guides:
      - desktop.md
      - service.md
      - migration.md
      - libraries.md
  - Using safeort:
      - installing.md
      - devices.md
      - choosing.md
      - recovery.md
      - ownership.md
      - models.md
      - swapping.md
      - isolation.md
      - pools.md
      - crashes.md
      - openvino.md
      - deployment.md
      - testing.md
      - shipping.md
      - Examples: examples/index.md
  - Reference:
      - api.md
      - docstrings.md
      - cli.md
      - errors.md
      - limits.md
  - Background:
      - performance.md
      - evidence.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            members_order: alphabetical
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
