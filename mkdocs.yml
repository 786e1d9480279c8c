site_name: grace_dl
site_description: Gradient compression for distributed training
site_dir: build/site
strict: true
hooks: [docs/site_hooks.py]
watch: [README.md, grace_dl]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            # Users never make these calls.
            filters:
              - "!^(_|on_train)"
              - "!^(elastic_memory|gather_objects|undo_for|follow|weights_were_replaced)$"
              - "!^(checks_ranks|start_check|bundle_of|send_bundle)$"
            heading_level: 3
            members_order: source
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - install.md
      - images.md
      - from-grace.md
  - Tasks:
      - choosing.md
      - ddp.md
      - fsdp.md
      - trainers.md
      - horovod.md
      - byteps.md
      - tensorflow.md
      - mxnet.md
      - every.md
      - checkpoints.md
      - elastic.md
      - own-methods.md
      - troubleshooting.md
  - Explanations:
      - concepts.md
      - updates.md
      - performance.md
      - gpu.md
  - Reference:
      - methods.md
      - api.md
      - details.md
      - reference.md
      - limits.md
  - For maintainers:
      - architecture.md
      - patches.md
      - developing.md
